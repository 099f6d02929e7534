"""The model that is served, and the limits that it sets to a request."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from pykls.backend.arrays import check_tokens
from pykls.chat.model import MOST_CHARS_PER_TOKEN, ChatModel
from pykls.engine.request import Requester
from pykls.server.errors import ApiError, too_long
from pykls.server.requests import Body

MAX_CONTROL_TOKENS = 32768
_MOST_IGNORED = 256
_Body = TypeVar("_Body", bound=Body)


@dataclass(frozen=True)
class Served:
    llm: ChatModel
    name: str
    # Where a request is silent.
    sampling: dict[str, Any]
    max_tokens: int | None
    log: Callable[[str], None]
    requester: Requester = field(default_factory=Requester)  # in the copy for one request
    _ignored: set[str] = field(default_factory=set)

    def parsed(self, fields: type[_Body], body: Any) -> _Body:
        request = fields.model_validate(body)
        self.ignores(request.unknown_fields)
        return request

    def ignores(self, names: Iterable[str]) -> None:
        """Logs each field of a request the first time that it has no effect."""
        for name in (each[:64] for each in names):
            if name not in self._ignored and len(self._ignored) < _MOST_IGNORED:
                self._ignored.add(name)
                self.log(f"[the request field {name!r} is ignored]")

    def check_length(self, chars: int) -> None:
        if chars > self.llm.n_ctx * MOST_CHARS_PER_TOKEN:
            raise too_long(f"{chars:,} characters", self.llm.n_ctx)

    def check_control_tokens(self, text: str) -> None:
        """llama.cpp takes time by the square of their number."""
        if self.llm.template.count_control_tokens(text) > MAX_CONTROL_TOKENS:
            raise ApiError(400, f"a text may spell out {MAX_CONTROL_TOKENS:,} control tokens")

    def tokens_of(self, name: str, given: str | list[int], special: bool) -> list[int]:
        if not isinstance(given, str):
            check_tokens(name, given, self.llm.vocab.n_tokens)
            return given
        self.check_length(len(given))
        if special:
            self.check_control_tokens(given)
        return self.llm.vocab.tokenize(given.encode(), special=special)
