"""The model alone: what it writes from the same prompt and seed, without the sender's help."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from pykls._native import Handle
from pykls.backend.arrays import Logits, Tokens
from pykls.backend.vocab import Vocab
from pykls.receipts.schema import Receipt
from pykls.sampling.chain import Chain
from pykls.sampling.params import SamplingParams

# These never put a token ahead of a likelier one. Any other setting, a future one too, may steer.
_IMPARTIAL = (
    *("seed", "temperature", "top_k", "top_p", "min_p", "top_n_sigma"),
    *("dynatemp_range", "dynatemp_exponent", "mirostat_mode", "mirostat_tau", "mirostat_eta"),
)
# A search of seeds finds any token that can be drawn, so those that the default min_p rules out
# count as the sender's. The margin is for rounding.
_WIDEST_GAP = math.log(20) + 1e-4


def new_chain(params: SamplingParams, prompt: list[int], vocab: Vocab, kls: Handle) -> Chain:
    """It borrows from the filter, which must outlive it."""
    return Chain(vocab.n_tokens, params, kls=kls, vocab=vocab, prompt=prompt, exact=True)


class Unsteered:
    """Follows an answer for as long as it would have written the same."""

    def __init__(
        self, receipt: Receipt, vocab: Vocab, kls: Handle, advice: Mapping[str, Any]
    ) -> None:
        """`advice` has the settings of the file's publisher, which count as the model's."""
        given, usual = receipt.params, SamplingParams(**advice).within(receipt.n_ctx)
        self._banned = [t for t in vocab.suppressed if given.logit_bias.get(t) == -math.inf]
        usual = replace(usual, logit_bias=dict.fromkeys(self._banned, -math.inf))
        off, prompt = SamplingParams().within(receipt.n_ctx), receipt.prompt_tokens
        undone = {
            name: getattr(usual, name)
            for name, value in vars(given).items()
            if name not in _IMPARTIAL and value not in (getattr(off, name), getattr(usual, name))
        }
        plain, cooler = replace(given, **undone), min(abs(given.temperature), usual.temperature)
        self._is_advised = plain == replace(usual, seed=given.seed, temperature=cooler)
        plain = replace(plain, logits_processor=[self._measure])
        self._chain = new_chain(plain, prompt, vocab, kls)
        self._means = [*undone, *(key for key in ("min_tokens", "guard") if getattr(receipt, key))]
        self.departure: int | None = None  # the first token that is not the model's alone
        self.upsets = 0  # tokens that were not the likeliest
        if vocab.retokenized(prompt) != prompt:
            self.depart(0, "prompt_tokens")

    @property
    def steered(self) -> list[str]:
        """All the means that the receipt holds, unless they changed nothing."""
        return [] if self.departure is None else self._means or ["sampling"]

    def depart(self, position: int, means: str | None = None) -> None:
        self.departure = position if self.departure is None else min(self.departure, position)
        self._means += [means] if means else []

    def follow(self, position: int, token: int, logits: Logits, context: Tokens) -> None:
        if self.departure is not None:
            return
        if self._chain.sample(logits, context) != token:
            self.depart(position)
        elif not (self._is_advised or self._gaps[token] <= _WIDEST_GAP):
            self.depart(position, "seed")
        else:
            self.upsets += bool(self._gaps[token])

    def _measure(self, _: Tokens, logits: Logits) -> Logits:
        """As a processor, it sees the logits after the file's filter."""
        logits[self._banned] = -math.inf
        self._gaps = logits.max() - logits
        return logits
