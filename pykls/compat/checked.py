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
from pykls.backend import binding as _upstream
from pykls.backend import limits as loading
from pykls.backend.vocab import Detokenizer
from pykls.engine.checkpoints import Checkpoints
from pykls.engine.slot import check_can_generate, check_open
from pykls.exact.coverage import check_covered
from pykls.exact.device import FORCED_ARGUMENTS, choose_device, raise_any_refusal
from pykls.gguf.shards import ModelFile

_Method = TypeVar("_Method", bound=Callable[..., Any])


def _while_open(stock: _Method) -> _Method:
    """After `close`, the stock method would hand llama.cpp a freed pointer."""

    @functools.wraps(stock)
    def checked(llm: llama_cpp.Llama, *args: Any, **kwargs: Any) -> Any:
        check_open(llm)
        return stock(llm, *args, **kwargs)

    return cast(_Method, checked)


class CheckedLlama(_upstream.ConstructorHooks):
    _loading_began = False

    def __init__(
        self,
        model: ModelFile,
        spelled: str | os.PathLike[str],
        arguments: dict[str, Any],
        given: dict[str, Any],
        exact: bool,
    ) -> None:
        """`given` holds the caller's stock arguments, and `arguments` those with the defaults."""
        loading.check_settings(arguments, model)
        if loading.reads_both_ways(arguments, model):
            given = given | {"n_ubatch": arguments["n_batch"]}  # llama.cpp cannot split the batch
        self._overruled: dict[str, Any] = {}
        if exact:
            check_covered(model, arguments)
            self._device = choose_device(arguments)
            self._overruled = {name: arguments[name] for name in FORCED_ARGUMENTS}
            given = given | FORCED_ARGUMENTS
        self._avoid_amx = loading.must_avoid_amx()
        self._positions = loading.position_limit(model)
        self._detokenizer = Detokenizer()
        self._checkpoints = Checkpoints()
        # The caller's own spelling of the path shows in responses.
        path = os.fspath(spelled if model.path == Path(spelled) else model.path)
        self._load(path, given, verbose=arguments["verbose"])
        _upstream.check_instance(self)
        _upstream.lower_context_limit(self, self._positions)

    def _load(self, path: str, kwargs: dict[str, Any], verbose: bool) -> None:
        self._loading_began = True
        with nullcontext() if verbose else _upstream.quiet_log():
            try:
                super().__init__(path, **kwargs)
            except ValueError as error:
                raise ValueError(f"{error}{'' if verbose else _upstream.logged_cause()}") from None
            except TemplateError as error:
                raise ValueError(f"the chat template of {path} is not valid: {error}") from error
            finally:
                if self._device:
                    raise_any_refusal()

    def eval(self, tokens: Sequence[int]) -> None:
        """Evaluate more tokens."""
        check_can_generate(self)
        end = self.n_tokens + len(tokens)
        check_integer("the number of tokens in this model's context", end, 0, self._positions)
        self._reserve_scores(end)
        self._checkpoints.forget_after(self.n_tokens)
        try:
            super().eval(tokens)
        finally:
            if self._device:
                raise_any_refusal()

    def reset(self) -> None:
        """Forget all tokens."""
        check_open(self)
        self._checkpoints.forget_after(0)
        super().reset()  # type: ignore[no-untyped-call]

    def load_state(self, state: llama_cpp.LlamaState) -> None:
        """Restore what `save_state` saved."""
        check_open(self)
        self._reserve_scores(state.n_tokens)
        self._checkpoints.forget_after(0)
        super().load_state(state)

    def _reserve_scores(self, rows: int) -> None:
        # With a draft model the stock class keeps every row of logits, but has room for one batch.
        if _upstream.keeps_all_logits(self) and rows > len(self.scores):
            scores = np.empty((min(2 * rows, self.n_ctx()), self.n_vocab()), dtype=np.single)
            scores[: self.n_tokens] = self.scores[: self.n_tokens]
            self.scores = scores

    def detokenize(
        self, tokens: list[int], prev_tokens: list[int] | None = None, special: bool = False
    ) -> bytes:
        """Turn tokens into UTF-8 text."""
        if type(self.tokenizer_) is not LlamaTokenizer:
            return super().detokenize(tokens, prev_tokens, special)
        check_open(self)
        return self._detokenizer.detokenize(self, tokens, special)

    n_ctx = _while_open(llama_cpp.Llama.n_ctx)
    embed = _while_open(llama_cpp.Llama.embed)
    save_state = _while_open(llama_cpp.Llama.save_state)
    tokenize = _while_open(llama_cpp.Llama.tokenize)

    def close(self) -> None:
        """Free the model."""
        if self._loading_began:
            self._checkpoints.forget_after(0)
            super().close()
