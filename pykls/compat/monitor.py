"""The guard's detector, on its own."""

from collections.abc import Callable

from pykls._checks import check_integer, check_number
from pykls.guard.reasoning import ReasoningState
from pykls.guard.remedy import Controller, Host

_MAX_ENTROPY = 1000


class Monitor:
    """The guard's detector alone, for one answer. `Llama.monitor` makes one."""

    def __init__(
        self, controller: Controller, block: ReasoningState, piece: Callable[[int], bytes]
    ) -> None:
        self._controller, self._block, self._piece = controller, block, piece
        self._length = 0
        self._host = Host(block)

    def step(self, token: int, entropy: float = 0.0) -> bool:
        """Take the answer's next token, and say whether it raises an alarm.

        `entropy` is in nats, of the distribution that the token came from; only `Guard.paper` uses
        it. After an alarm the evidence starts again from zero.
        """
        token = check_integer("token", token, 0)
        # A computed entropy can round to just below zero.
        entropy = max(0.0, check_number("entropy", entropy, -1e-3, _MAX_ENTROPY))
        piece = self._piece(token)
        self._controller.step(piece, self._block.is_open, token, entropy)
        self._block.append(piece)
        self._length += 1
        return any(self._controller.remedies(self._host, None))

    def rewind(self, length: int) -> None:
        """Return to the state after the first `length` tokens of the answer."""
        self._length = check_integer("length", length, 0, self._length)
        self._controller.rewind(self._length)
        self._block.truncate(self._length)
