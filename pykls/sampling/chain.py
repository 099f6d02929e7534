"""The sampler chain of one answer, which can be wound back as a whole."""

import ctypes
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import llama_cpp
import numpy as np

from pykls._native import Handle, ffi, lib
from pykls.backend.arrays import Logits, Tokens
from pykls.backend.binding import HOST
from pykls.sampling.params import Sampler, SamplingParams, new_chain

Processor = Callable[[Tokens, Logits], Logits]

_CANDIDATE = np.dtype([("id", np.int32), ("logit", np.float32), ("p", np.float32)])


def own_sampler(n_vocab: int, kls: Handle, measures_entropy: bool) -> Sampler:
    """Our llama_sampler, with a copy of a C filter, which may be None."""
    return Sampler.of_ours(lib.pykls_sampler_new(HOST, n_vocab, kls or ffi.NULL, measures_entropy))


class _Linked:
    """A llama.cpp chain that only borrows its members, so that they can be replaced."""

    def __init__(self, members: Sequence["Sampler | _Linked"]) -> None:
        self._members = list(members)
        self.pointer: Any = new_chain([member.pointer for member in members])
        address = ctypes.cast(self.pointer, ctypes.c_void_p).value
        self.handle: Handle = ffi.cast("pykls_llama_sampler *", address)
        weakref.finalize(self, self._free, self.pointer, self._members).atexit = False

    def replace_last(self, member: Sampler) -> None:
        llama_cpp.llama_sampler_chain_remove(self.pointer, len(self._members) - 1)
        self._members[-1] = member
        llama_cpp.llama_sampler_chain_add(self.pointer, member.pointer)

    @staticmethod
    def _free(pointer: Any, _members_kept_alive: object) -> None:
        while llama_cpp.llama_sampler_chain_n(pointer):
            llama_cpp.llama_sampler_chain_remove(pointer, 0)
        llama_cpp.llama_sampler_free(pointer)


class Chain:
    """Our sampler, the caller's processors, the constraints, and last the picker."""

    def __init__(
        self,
        n_vocab: int,
        picking: SamplingParams,
        seed: int,
        *,
        own: Sampler | None = None,
        processors: Sequence[Processor] = (),
        constraints: Sequence[Sampler] = (),
        exact: bool = False,
    ) -> None:
        self.picking = picking
        self._n_vocab = n_vocab
        self._own = own
        self._exact = exact
        self._callers_processors = self._processors = list(processors)
        self._constraints = constraints
        self._picker = picking.build(seed, n_vocab, exact)
        self._stock = _Linked([*constraints, self._picker])
        self._whole = _Linked([own, self._stock]) if own else self._stock
        self._use(self._picker, picking)
        self._accepted: list[int] = []
        # Random state and mirostat's target move when a token is picked, not when it is accepted,
        # so no replay rebuilds them. We keep the picker as it was before each unsettled token.
        self._earlier_pickers: deque[Sampler] = deque()

        self._candidates = np.empty(n_vocab, dtype=_CANDIDATE)
        self._array = ffi.new("pykls_candidates *")
        self._array.data = ffi.cast("pykls_candidate *", self._candidates.ctypes.data)
        self._token = ffi.new("int32_t *")

    def sample(self, logits: Logits, context: Tokens) -> int:
        """Pick and accept the token that follows `context`."""
        before = self._picker if self.picking.is_greedy else self._picker.clone()
        lib.pykls_candidates_fill(self._array, ffi.from_buffer("float[]", logits), self._n_vocab)
        if self._processors:
            self._run_processors(context)
        remaining = self._stock if self._processors else self._whole
        status = lib.pykls_chain_draw(
            HOST, remaining.handle, self._whole.handle, self._array, self._token
        )
        if status != lib.PYKLS_OK:
            raise _explain_failure(logits)
        self._earlier_pickers.append(before)
        self._accepted.append(self._token[0])
        return self._accepted[-1]

    def _run_processors(self, context: Tokens) -> None:
        # They run between two C calls rather than in a callback, so their exceptions propagate.
        if self._own:
            HOST.sampler_apply(self._own.handle, self._array)
        scores = self._candidates["logit"]
        for processor in self._processors:
            scores[:] = processor(context, scores)

    def force(self, token: int) -> int:
        """Accept a token that was not picked. Never under a grammar, which might forbid it."""
        HOST.sampler_accept(self._whole.handle, token)
        self._earlier_pickers.append(
            self._picker if self.picking.is_greedy else self._picker.clone()
        )
        self._accepted.append(token)
        return token

    @property
    def entropy(self) -> float:
        """Of the last logits, if our sampler was asked to measure it."""
        return float(lib.pykls_sampler_entropy(self._own.handle)) if self._own else 0.0

    def commit(self, length: int) -> None:
        """Promise never to rewind to fewer than `length` tokens."""
        while len(self._earlier_pickers) > len(self._accepted) - length:
            self._earlier_pickers.popleft()

    def rewind(self, length: int) -> None:
        """Return to the state after `length` tokens, with the caller's own way of picking."""
        while len(self._accepted) > length:
            self._accepted.pop()
            self._picker = self._earlier_pickers.pop()
        if self._own:
            llama_cpp.llama_sampler_reset(self._own.pointer)
        for constraint in self._constraints:
            llama_cpp.llama_sampler_reset(constraint.pointer)
            for token in self._accepted:
                HOST.sampler_accept(constraint.handle, token)
        self.end_override()

    def begin_override(
        self, picking: SamplingParams, seed: int, steering: Processor | None = None
    ) -> None:
        """Pick another way for now. The processors and the constraints still hold."""
        self._use(picking.build(seed, self._n_vocab, self._exact), picking, steering)

    def end_override(self) -> None:
        self._use(self._picker, self.picking)

    def _use(
        self, picker: Sampler, picking: SamplingParams, steering: Processor | None = None
    ) -> None:
        self._stock.replace_last(picker)
        self._processors = self._callers_processors + ([steering] if steering else [])
        if self._own:
            needs_all = self._processors or self._constraints
            lib.pykls_sampler_shortlist(
                self._own.handle, 0 if needs_all else picking.candidates_needed
            )


def _explain_failure(logits: Logits) -> Exception:
    if np.isnan(logits).any():
        return RuntimeError("the model's logits are NaN; its file or this build may be broken")
    return ValueError(
        "no token can be picked: the grammar, logit_bias, logits_processor or temperature "
        "left every logit at -inf or NaN"
    )
