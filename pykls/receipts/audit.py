"""Checks a receipt against a model: the cheap things first, and then every draw."""

import os
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from pykls._native import Handle, lib
from pykls._progress import progress_bar
from pykls.backend.context import Context
from pykls.backend.hparams import check_hparams
from pykls.backend.limits import position_limit, trained_context
from pykls.backend.model import Model
from pykls.exact.coverage import check_covered
from pykls.exact.device import choose_device
from pykls.gguf.digest import sha256_of
from pykls.gguf.shards import ModelFile
from pykls.gguf.tables import read_tables
from pykls.receipts.record import Record, checksum
from pykls.receipts.replay import AnswerPart, Discrepancy, Replay, new_answer
from pykls.receipts.schema import Receipt, from_record
from pykls.receipts.unsteered import Unsteered
from pykls.sampling.filter_settings import settings_for

_QUOTED_CHARS = 40


@dataclass(frozen=True)
class Audit:
    """What a receipt that replays has shown."""

    receipt: Receipt
    steered: list[str]  # the fields with which the sender may have chosen the answer
    upsets: int  # tokens that the seed drew over a likelier one
    spelled: str  # the answer, with control tokens
    passages: list[AnswerPart]
    erased: list[str]  # by each of the guard's actions
    checked_tokens: int
    biases: list[tuple[str, float]]  # those of the answer's tokens first, and then the largest


def audit(
    model: ModelFile, record: Record, advice: Mapping[str, Any], threads: int | None = None
) -> Audit:
    """Raises `Discrepancy` for the first thing that differs. `advice` is the file's on sampling."""
    receipt = from_record(record)
    if (sha256 := sha256_of(shard.path for shard in model.shards)) != receipt.model_sha256:
        found = f"{model.path} has {sha256}"
        if len(model.shards) > 1:
            found = (
                f"the {len(model.shards)} shards of {model.path} together have {sha256}; "
                "splitting a model changes its hash"
            )
        raise Discrepancy(
            "model_sha256",
            f"it is for a file with the SHA-256 {receipt.model_sha256} ({receipt.model}), "
            f"but {found}",
        )
    if receipt.arithmetic != lib.PYKLS_ARITHMETIC_VERSION:
        raise ValueError(
            f"the receipt needs version {receipt.arithmetic} of the arithmetic; upgrade pykls to "
            "check it"
        )
    stretches = _stretches(receipt)
    length, count = _context_needed(model, receipt), sum(map(len, stretches))
    if not count:
        raise ValueError("the receipt's answer has no tokens, so there is nothing to check")
    check_hparams(model)
    check_covered(model, {})
    with closing(Model(model.path, 0, choose_device(0, model))) as loaded:
        context = loaded.new_context(length, Context.max_outputs, threads)
        context.check_can_generate()
        _check_texts(receipt, context)
        vocab, written = context.vocab, set(receipt.tokens)
        kls = _filter(model, receipt.filter_table, vocab.n_tokens)
        alone = Unsteered(receipt, vocab, kls, advice)
        replay = Replay(receipt, context, kls, alone)
        with progress_bar("checking", count, delay=3) as bar:
            for _ in replay.run(stretches):
                bar.update()
        erased = [vocab.verbatim(action.erased) for action in receipt.guard]
        ranked = sorted(
            receipt.sampling.logit_bias, key=lambda b: (b[0] not in written, -abs(b[1]))
        )
        biases = [(vocab.verbatim([token]), bias) for token, bias in ranked]
    if receipt.checksum != checksum(record):
        raise Discrepancy("checksum", "every draw holds, but a field has been edited")
    return Audit(
        receipt,
        alone.steered,
        alone.upsets,
        replay.spelled(),
        replay.passages(),
        erased,
        count,
        biases,
    )


def _stretches(receipt: Receipt) -> list[list[int]]:
    """The tokens that were written before the guard's first action, and after each."""
    answer, found = list(receipt.tokens), []
    for action in reversed(receipt.guard):
        if action.keep > len(answer):
            raise Discrepancy("guard", f"the guard keeps {action.keep:,} tokens of {len(answer):,}")
        found.append(answer[action.keep :])
        answer[action.keep :] = action.erased
    return [answer, *reversed(found)]


def _context_needed(model: ModelFile, receipt: Receipt) -> int:
    answers = [len(receipt.tokens), *(each.keep + len(each.erased) for each in receipt.guard)]
    if max(answers) > receipt.max_tokens:
        raise Discrepancy("max_tokens", f"the answer has {max(answers):,} tokens, which is more")
    n_prompt = len(receipt.prompt_tokens)
    most = min(receipt.n_ctx, trained_context(model), position_limit(model))
    if n_prompt + receipt.max_tokens > most:
        raise Discrepancy("n_ctx", f"the prompt and max_tokens do not fit in {most:,} tokens")
    # LongRoPE's angles depend on the size of the context. No other logits do.
    return most if "rope_factors_long.weight" in model.tensors else n_prompt + max(answers)


def _check_texts(receipt: Receipt, context: Context) -> None:
    vocab = context.vocab
    if not receipt.prompt_tokens:
        raise Discrepancy("prompt_tokens", "there are none")
    for field, tokens in {
        "prompt_tokens": receipt.prompt_tokens,
        "tokens": receipt.tokens,
        "guard": [token for action in receipt.guard for token in action.erased],
        "sampling": [token for token, _ in receipt.sampling.logit_bias],
    }.items():
        if (largest := max(tokens, default=0)) >= vocab.n_tokens:
            raise Discrepancy(field, f"the model has no token {largest}")
    _compare("prompt", receipt.prompt, vocab.verbatim(receipt.prompt_tokens))
    answer = new_answer(receipt, context)
    for token in receipt.tokens:
        answer.append(token)
    _compare("text", receipt.text, answer.final_text)


def _compare(field: str, claimed: str, spelled: str) -> None:
    if claimed != spelled:
        at = len(os.path.commonprefix([claimed, spelled]))  # noqa: RUF071 (these are not paths)
        said, found = (text[at : at + _QUOTED_CHARS] for text in (claimed, spelled))
        raise Discrepancy(
            field, f"from character {at:,} it has {said!r}, but its tokens spell {found!r}"
        )


def _filter(model: ModelFile, index: int | None, n_vocab: int) -> Handle:
    if index is None:
        return None
    tables = read_tables(model)
    if index >= len(tables):
        raise Discrepancy("filter_table", f"the file has no filter table {index}")
    return settings_for(tables[index].gain, model).build(n_vocab)
