"""The sampler chain of one answer, which can be wound back as a whole."""

from collections import deque
from collections.abc import Sequence

import numpy as np

from pykls._native import Handle, ffi, lib, owned
from pykls.backend.arrays import CANDIDATE, Logits, Tokens
from pykls.backend.binding import HOST
from pykls.backend.grammar_host import Mask
from pykls.backend.samplers import Sampler, SamplerChain
from pykls.backend.vocab import Vocab
from pykls.sampling.params import Processor, SamplingParams


class Chain:
    """The filter, the caller's processors, the constraints, and last the picker."""

    def __init__(
        self,
        n_vocab: int,
        params: SamplingParams,
        *,
        kls: Handle = None,  # a C filter, which is copied
        measures_entropy: bool = False,
        vocab: Vocab | None = None,  # for DRY, which reads the prompt too
        prompt: Sequence[int] = (),
        exact: bool = False,
    ) -> None:
        self.params = params
        self._n_vocab = n_vocab
        self.entropy = 0.0  # of the last logits, if it is measured
        scanner = lib.pykls_scanner_new(n_vocab, kls or ffi.NULL, measures_entropy)
        self._scanner = owned(scanner, lib.pykls_scanner_free)
        self._exact = exact
        self._callers_processors = self._processors = list(params.logits_processor)
        self._constraints = params.constraints(n_vocab, exact)
        self._dry = params.dry_samplers(vocab, exact)
        self._dry_prompt = prompt[max(len(prompt) - params.dry_penalty_last_n, 0) :]
        self._constraints += self._dry
        self._prime()
        self._picker = params.picker(n_vocab, exact)
        self._whole = SamplerChain([*self._constraints, self._picker])
        self._use(self._picker, params)
        self._accepted: list[int] = []
        # Random state and mirostat's target move when a token is picked, not when it is accepted,
        # so no replay rebuilds them. We keep the picker as it was before each uncommitted token.
        self._earlier_pickers: deque[Sampler] = deque()

        self._candidates = np.empty(n_vocab, dtype=CANDIDATE)
        self._array = ffi.new("pykls_candidates *")
        self._data = ffi.cast("pykls_candidate *", self._candidates.ctypes.data)
        self._token = ffi.new("int32_t *")

    def _prime(self) -> None:
        for sampler in self._dry:
            for token in self._dry_prompt:
                HOST.sampler_accept(sampler.handle, token)

    def sample(self, logits: Logits, context: Tokens, allowed: Mask | None = None) -> int:
        """Pick and accept the token that follows `context`. A grammar says what is `allowed`."""
        before = self._picker if self.params.is_greedy else self._picker.clone()
        self._array.data = self._data  # XTC moves it
        shortlist = self.logits_needed if allowed is None else 0
        row = ffi.from_buffer("float[]", logits)
        self.entropy = lib.pykls_scanner_fill(self._scanner, row, shortlist, self._array)
        # They run between two C calls rather than in a callback, so their exceptions propagate.
        for processor in self._processors:
            self._candidates["logit"] = processor(context, self._candidates["logit"])
        remaining: Sampler | SamplerChain = self._whole
        if allowed is not None:  # last, so that no bias can overrule it
            for constraint in self._constraints:
                HOST.sampler_apply(constraint.handle, self._array)
            np.putmask(self._candidates["logit"], ~allowed, -np.inf)
            remaining = self._in_use
        status = lib.pykls_chain_draw(
            HOST, remaining.handle, self._whole.handle, self._array, self._token
        )
        if status != lib.PYKLS_OK:
            raise _explain_failure(logits)
        self._earlier_pickers.append(before)
        self._accepted.append(self._token[0])
        return self._accepted[-1]

    def sample_or_end(
        self, logits: Logits, context: Tokens, allowed: Mask | None, vocab: Vocab
    ) -> int:
        """A grammar that is complete gets its end, whatever forbids that."""
        try:
            return self.sample(logits, context, allowed)
        except ValueError:
            ends = vocab.end_tokens
            if allowed is None or not 0 < allowed[ends].sum() == allowed.sum():
                raise
            return self.force(ends[0])

    def force(self, token: int) -> int:
        """Accept a token that was not picked."""
        HOST.sampler_accept(self._whole.handle, token)
        self._earlier_pickers.append(
            self._picker if self.params.is_greedy else self._picker.clone()
        )
        self._accepted.append(token)
        return token

    def commit(self, length: int) -> None:
        """Promise never to rewind to fewer than `length` tokens."""
        while len(self._earlier_pickers) > len(self._accepted) - length:
            self._earlier_pickers.popleft()

    def rewind(self, length: int) -> None:
        """Return to the state after `length` tokens, with the caller's own way of picking."""
        while len(self._accepted) > length:
            self._accepted.pop()
            self._picker = self._earlier_pickers.pop()
        lib.pykls_scanner_reset(self._scanner)
        for constraint in self._constraints:
            constraint.reset()
        self._prime()
        for constraint in self._constraints:
            for token in self._accepted:
                HOST.sampler_accept(constraint.handle, token)
        self.end_override()

    def begin_override(self, params: SamplingParams, penalty: Processor | None = None) -> None:
        """Pick another way for now. The processors and the constraints still hold."""
        self._use(params.picker(self._n_vocab, self._exact), params, penalty)

    def end_override(self) -> None:
        self._use(self._picker, self.params)

    def _use(
        self, picker: Sampler, params: SamplingParams, penalty: Processor | None = None
    ) -> None:
        self._whole.replace_last(picker)
        self._in_use = picker
        self._processors = self._callers_processors + ([penalty] if penalty else [])
        needs_all = self._processors or self._constraints
        self.logits_needed = 0 if needs_all else params.candidates_needed  # 0 for all


def _explain_failure(logits: Logits) -> Exception:
    if np.isnan(logits).any():
        return RuntimeError("the model's logits are NaN; its file or this build may be broken")
    return ValueError(
        "no token can be picked: the grammar, logit_bias, logits_processor or temperature "
        "left every logit at -inf or NaN"
    )
