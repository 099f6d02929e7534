"""The engine's view of a Llama's context. Its caller may change that between any two steps."""

from collections.abc import Sequence

from pykls.backend.arrays import Logits, Tokens
from pykls.backend.context import Context, Entry
from pykls.compat.checked import CheckedLlama
from pykls.engine.slot import Slot, shared_length

# Marks a checkpoint before which all was read in whole batches, as a reading from the start is.
ALIGNED = "aligned"


class StockContext(Context):
    """It reads through `Llama.eval`, and so has stock's batches, bits and `scores`."""

    def __init__(self, llm: CheckedLlama) -> None:
        llm._check_can_generate()
        super().__init__(llm.ctx, llm.context_params, llm._vocab, llm._device)
        self._llm = llm
        self.n_ctx, self.n_batch = llm._n_ctx, min(llm.n_batch, self.n_batch)
        if llm._logits_all:
            self.max_outputs = self.n_batch

    def decode(self, entries: Sequence[Entry]) -> Logits:
        llm, rows = self._llm, sum(entry[3] for entry in entries)
        llm._requires_eval = True  # Ctrl-C may come after the batch, but before its count
        if rows == 1 or llm._logits_all:
            self._take_turn()
            llm.eval([entry[0] for entry in entries])
        else:
            try:
                self._run(entries)
            finally:
                self.free_batch()
        # A callback may use the model while these are still needed.
        return self.logits(rows).copy()


class StockSlot(Slot):
    """For one answer. Its prompt is owed the bits that stock gets by reading from the start."""

    _unsettled_tail = 0

    def __init__(self, llm: CheckedLlama, context: StockContext) -> None:
        super().__init__(context, 0)
        self._llm, self.checkpoints = llm, llm._checkpoints
        self._first_mark: str | None = ALIGNED  # since it first seeks the prompt

    @property
    def tokens(self) -> Tokens:
        return self._llm.input_ids[: self._llm.n_tokens]

    @tokens.setter
    def tokens(self, tokens: Tokens) -> None:
        self._llm.input_ids[: len(tokens)] = tokens
        self._llm.n_tokens = len(tokens)

    def seek(self, tokens: Tokens, mark: str | None = None) -> Logits | None:
        llm, mark, self._first_mark = self._llm, mark or self._first_mark, None
        # Vision handlers rely on this: what they put in the cache cannot be read again.
        if (
            not llm._requires_eval
            and shared_length(self.tokens, tokens) == len(tokens) == llm.n_tokens
        ):
            return self._context.logits(1).flatten()
        llm._requires_eval = True
        return super().seek(tokens, mark)

    def _marks(self, start: int, end: int, n_prompt: int) -> set[str]:
        last = self.checkpoints.latest(start, ALIGNED)
        is_aligned = start == (last.length if last else 0) and end - start == self._context.n_batch
        return super()._marks(start, end, n_prompt) | ({ALIGNED} if is_aligned else set())

    def clear(self) -> None:
        self._llm.reset()
        self._context.clear()

    def rest_at(self, tokens: Tokens) -> None:
        """Leave the model as if it had never read past these tokens."""
        if shared_length(self.tokens, tokens) == len(tokens) and self.seek(tokens) is None:
            self._llm.eval(tokens[self._llm.n_tokens :].tolist())
