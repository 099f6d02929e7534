"""A `llama_cpp.Llama` that raises where the stock one would crash."""

import functools
import os
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any, TypeVar, cast

import llama_cpp
import numpy as np
from jinja2 import TemplateError
from llama_cpp.llama_tokenizer import LlamaTokenizer

from pykls._checks import check_integer
from pykls.backend import limits
from pykls.backend.adapters import check_adapter
from pykls.backend.binding import check_instance
from pykls.backend.context import CANNOT_GENERATE
from pykls.backend.log import logged_cause, quiet_log
from pykls.backend.vocab import Vocab
from pykls.compat.hooks import EXACT_ARGUMENTS, ConstructorHooks
from pykls.compat.lock import ModelLock
from pykls.engine.checkpoints import Checkpoints
from pykls.exact.coverage import NOT_CAUSAL, check_covered
from pykls.exact.device import choose_device
from pykls.exact.embeddings import normalized
from pykls.gguf.shards import ModelFile

_Method = TypeVar("_Method", bound=Callable[..., Any])


def _while_open(method: _Method) -> _Method:
    """After `close`, it would hand llama.cpp a freed pointer."""

    @functools.wraps(method)
    def checked(owner: Any, *args: Any, **kwargs: Any) -> Any:
        with owner._usage.held():
            return method(owner, *args, **kwargs)

    return cast(_Method, checked)


def in_turn(method: _Method) -> _Method:
    @functools.wraps(method)
    def checked(llm: Any, *args: Any, **kwargs: Any) -> Any:
        with llm._usage.turn():
            return method(llm, *args, **kwargs)

    return cast(_Method, checked)


class CheckedTokenizer(LlamaTokenizer):
    """It may outlive its model. The stock one also loses the text of a long token."""

    def __init__(self, llama: "CheckedLlama") -> None:
        super().__init__(llama)
        self._usage, self._vocab = llama._usage, llama._vocab

    tokenize = _while_open(LlamaTokenizer.tokenize)

    @_while_open
    def detokenize(
        self, tokens: list[int], prev_tokens: list[int] | None = None, special: bool = False
    ) -> bytes:
        return self._vocab.detokenize(tokens, special)


class CheckedLlama(ConstructorHooks):
    def __init__(
        self,
        model: ModelFile,
        spelled: str | os.PathLike[str],
        arguments: dict[str, Any],
        given: dict[str, Any],
        exact: bool,
    ) -> None:
        """`given` holds the caller's stock arguments, and `arguments` those with the defaults."""
        limits.check_settings(arguments, model)
        reads_both_ways = limits.reads_both_ways(arguments, model)
        # llama.cpp cannot split such a batch, and would pool only the last part of a text.
        pools = arguments["embedding"] and (exact or limits.pools_whole_texts(arguments, model))
        if reads_both_ways or pools:
            given = given | {"n_ubatch": arguments["n_batch"]}
        self._only_embeds = exact and reads_both_ways
        self._overruled: dict[str, Any] = {}
        if exact:
            check_covered(model, arguments)
            self._device = choose_device(arguments["n_gpu_layers"], model)
            self._overruled = {name: arguments[name] for name in EXACT_ARGUMENTS}
            given = given | EXACT_ARGUMENTS
        if arguments["lora_path"]:
            check_adapter(Path(arguments["lora_path"]), model)
        self._avoid_amx = limits.must_avoid_amx()
        self._positions = limits.position_limit(model)
        self._usage = ModelLock()
        self._checkpoints = Checkpoints()
        # The caller's own spelling of the path shows in responses.
        path = os.fspath(spelled if model.path == Path(spelled) else model.path)
        self._load(path, given, verbose=arguments["verbose"])
        self._stack.callback(self._checkpoints.forget_after, 0)
        check_instance(self)
        self._n_ctx: int = min(self._n_ctx, self._positions)
        if len(self.input_ids) < self._n_ctx:  # older releases overlook that llama.cpp pads n_ctx
            self.input_ids = np.zeros(self._n_ctx, dtype=np.intc)
        self._vocab = Vocab(self.model, model.path)
        self._stack.callback(self._vocab.grammars.close)
        if not arguments["tokenizer"]:
            self.tokenizer_ = self.tokenizer()

    def _load(self, path: str, kwargs: dict[str, Any], verbose: bool) -> None:
        with limits.loading_lock, nullcontext() if verbose else quiet_log():
            try:
                super().__init__(path, **kwargs)
            except ValueError as error:
                raise ValueError(f"{error}{'' if verbose else logged_cause()}") from None
            except TemplateError as error:
                raise ValueError(f"the chat template of {path} is not valid: {error}") from error
            finally:
                if self._device:
                    self._device.raise_any_refusal()

    def _check_can_generate(self) -> None:
        """llama.cpp would follow a null pointer."""
        if self.model_params.vocab_only or not llama_cpp.llama_get_memory(self.ctx):
            raise ValueError(CANNOT_GENERATE)
        if self._only_embeds:
            raise ValueError(NOT_CAUSAL)

    @in_turn
    def eval(self, tokens: Sequence[int]) -> None:
        """Evaluate more tokens."""
        self._check_can_generate()
        end = self.n_tokens + len(tokens)
        check_integer("the number of tokens in this model's context", end, 0, self._positions)
        self._reserve_scores(end)
        self._checkpoints.forget_after(self.n_tokens)
        try:
            super().eval(tokens)
        finally:
            if self._device:
                self._device.raise_any_refusal()

    @in_turn
    def reset(self) -> None:
        """Forget all tokens."""
        self._checkpoints.forget_after(0)
        super().reset()  # type: ignore[no-untyped-call]

    @in_turn
    def load_state(self, state: llama_cpp.LlamaState) -> None:
        """Restore what `save_state` saved."""
        self._reserve_scores(state.n_tokens)
        self._checkpoints.forget_after(0)
        super().load_state(state)

    @in_turn
    def embed(
        self,
        input: str | list[str],
        normalize: bool = False,
        truncate: bool = True,
        return_count: bool = False,
    ) -> Any:
        """The embedding of a text, or of each text in a list."""
        if not self._device:
            return super().embed(input, normalize, truncate, return_count)
        texts = [input] if isinstance(input, str) else input
        is_pooled = llama_cpp.llama_pooling_type(self.ctx) != llama_cpp.LLAMA_POOLING_TYPE_NONE
        vectors, count = [], 0
        try:
            # Unpooled, the stock method reads the wrong rows for all but a batch's first text.
            for batch in [texts] if is_pooled else [[text] for text in texts]:
                found, tokens = super().embed(batch, False, truncate, True)
                vectors += found
                count += tokens
        finally:
            self._device.raise_any_refusal()
        if normalize:
            vectors = [normalized(v) if is_pooled else [*map(normalized, v)] for v in vectors]
        result = vectors[0] if isinstance(input, str) else vectors
        return (result, count) if return_count else result

    def _reserve_scores(self, rows: int) -> None:
        # With a draft model the stock class keeps every row of logits, but has room for one batch.
        if self._logits_all and rows > len(self.scores):
            scores = np.empty((min(2 * rows, self.n_ctx()), self.n_vocab()), dtype=np.single)
            scores[: self.n_tokens] = self.scores[: self.n_tokens]
            self.scores = scores

    @_while_open
    def tokenizer(self) -> LlamaTokenizer:
        """The model's own tokenizer."""
        return CheckedTokenizer(self)

    n_ctx = _while_open(llama_cpp.Llama.n_ctx)
    n_embd = _while_open(llama_cpp.Llama.n_embd)
    n_vocab = _while_open(llama_cpp.Llama.n_vocab)
    pooling_type = _while_open(llama_cpp.Llama.pooling_type)
    token_bos = _while_open(llama_cpp.Llama.token_bos)
    token_eos = _while_open(llama_cpp.Llama.token_eos)
    token_nl = _while_open(llama_cpp.Llama.token_nl)
    create_embedding = in_turn(llama_cpp.Llama.create_embedding)
    save_state = in_turn(llama_cpp.Llama.save_state)

    def close(self) -> None:
        """Free the model. If a call is under way, that fails, and frees it as it leaves."""
        if hasattr(self, "_stack"):
            self._usage.close(self._stack.close)
