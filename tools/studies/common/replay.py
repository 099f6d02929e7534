"""Shows the guard a text that is written already. Until it acts, it changes no token."""

from collections.abc import Callable, Sequence
from typing import Any

from pykls.chat.model import ChatModel
from pykls.guard.controller import GuardController
from pykls.guard.reasoning import Delimiters, ReasoningState
from pykls.guard.remedy import Host, Opinion, Question, Remedy
from pykls.guard.request import UserRequest
from pykls.guard.settings import Guard
from tools.studies.common.saved import Saved

Asking = Callable[[UserRequest], Opinion]

_THINK = Delimiters(b"<think>", b"</think>", b"</think>")


class _WrittenAnswer(Host):
    def __init__(self, max_tokens: int) -> None:
        super().__init__(ReasoningState([_THINK], b""))
        self.opinion, self.max_tokens, self.answer_start = None, max_tokens, 0

    @property
    def start(self) -> int:
        return 0 if self.block.is_open else self.answer_start


def first_remedy(
    pieces: Sequence[bytes],
    messages: list[Any],
    ask: Asking = lambda _: Opinion.UNKNOWN,
    max_tokens: int = Host.max_tokens,
    schema: str = "",
) -> tuple[int, Remedy] | None:
    """With the number of bytes that had been read by then."""
    request, host, read = UserRequest(messages, schema), _WrittenAnswer(max_tokens), 0
    guard = GuardController(Guard(), request)
    for piece in pieces:
        guard.step(piece, is_reasoning := host.block.is_open)
        host.block.append(piece)
        read += len(piece)
        host.answer_start = read if is_reasoning else host.answer_start
        for step in guard.remedies(host, None):
            if isinstance(step, Remedy):
                return read, step
            if isinstance(step, Question):
                host.opinion = ask(request)
    return None


def asking(model: ChatModel, saved: Saved) -> Asking:
    """Each opinion is saved, since a large model takes seconds over it."""

    def ask(request: UserRequest) -> Opinion:
        if not (asker := model.guard.side_questions):
            return Opinion.UNKNOWN
        if not saved.get("opinion", request.text):
            opinion, _ = asker.ask(model.engine.context, request)
            saved.put({"opinion": opinion.name}, "opinion", request.text)
        return Opinion[saved.get("opinion", request.text)["opinion"]]

    return ask
