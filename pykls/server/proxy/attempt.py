"""What is known of one request's stream."""

from os.path import commonprefix

from pykls._checks import INT32_MAX
from pykls.server.dialects.dialect import MessagePart, PartKind, RetryRequest, text_parts

_CLOSING = "</think>"


class Attempt:
    def __init__(self, retry: RetryRequest | None = None, echoes: bool = False) -> None:
        self.is_retry = retry is not None
        self.finish: str | None = None
        self.tail: list[bytes] = []  # the frames from the one that finishes the answer on
        self.lasts_to = INT32_MAX  # in tokens; then the client's own sampling returns
        self.events = self.tokens = self.uncounted_tokens = 0
        echo = text_parts(retry.reasoning, retry.content) if retry and echoes else []
        self._echoes = {part.kind: part.text.lstrip() for part in echo}
        self._begun: set[PartKind] = set()
        self._is_inline = self._thinks = bool(retry and retry.thinks_on)
        self._held = ""  # what may begin the closing tag

    def new_parts(self, parts: list[MessagePart]) -> list[MessagePart]:
        """As the first request would have given them."""
        found = (each for part in parts for each in self._sorted(self._less_echo(part)))
        return [each for each in found if each.text or each.call]

    def _less_echo(self, part: MessagePart) -> MessagePart:
        if not (echo := self._echoes.get(part.kind)):
            return part
        text = part.text if part.kind in self._begun else part.text.lstrip()
        self._begun |= {part.kind} if text else set()
        shared = len(commonprefix([echo, text]))  # noqa: RUF071 (these are not paths)
        self._echoes[part.kind] = echo[shared:] if shared == len(text) else ""
        return part._replace(text=text[shared:])

    def _sorted(self, part: MessagePart) -> list[MessagePart]:
        if not self._is_inline or part.kind is not PartKind.CONTENT:
            return [part]
        thought, content = "", part.text
        if self._thinks:
            thought, tag, content = (self._held + content).partition(_CLOSING)
            begun = (_CLOSING[:size] for size in range(len(_CLOSING)))
            self._held = "" if tag else max(filter(thought.endswith, begun), key=len)
            thought, self._thinks = thought.removesuffix(self._held), not tag
        self._is_inline = not content.strip()
        return text_parts(thought, content.lstrip())
