"""An answer as OpenAI's message, whole or as it grows."""

import codecs
import secrets

from pykls.chat.parser import OutputParser, ParsedCall
from pykls.chat.probes import Json
from pykls.engine.answer import Answer


class MessageReader:
    """Parses one answer, and gives what each part of it adds to the message."""

    def __init__(self, parser: OutputParser, most_calls: int | None, is_legacy: bool) -> None:
        self._parser, self._is_legacy = parser, is_legacy
        self._most_calls = 1 if is_legacy else most_calls
        self._decoder = codecs.getincrementaldecoder("utf-8")("ignore")
        self._sent = {"reasoning_content": 0, "content": 0}  # parts
        self._arguments_sent: list[int] = []  # parts, of each call

    def read(self, answer: Answer, tokens: slice, is_last: bool) -> None:
        """The parser needs the control tokens too, which the answer's text lacks."""
        for index in range(*tokens.indices(answer.n_tokens)):
            start, end = answer.offset(index), answer.offset(index + 1)
            if start == end <= answer.final_bytes:
                name = answer.vocab.piece(answer.tokens[index], special=True)
                self._parser.feed(name.decode(errors="ignore"), is_hidden=True)
            else:
                data = answer.data[start : min(end, answer.final_bytes)]
                self._parser.feed(self._decoder.decode(data))
        if is_last:
            self._parser.finish()

    def finish_reason(self, reason: str | None) -> str | None:
        if reason == "stop" and any(call.is_whole for call in self._parser.calls):
            return "function_call" if self._is_legacy else "tool_calls"
        return reason

    def message(self) -> Json:
        calls = [_head(call) for call in self._parser.calls if call.is_whole][: self._most_calls]
        empty = {"role": "assistant", "content": None if calls else ""}
        return empty | self._texts() | self._field(calls)

    def delta(self, sends_parts: bool) -> Json:
        calls, sent = [], self._arguments_sent
        first = max(len(sent) - 1, 0)
        ready = [call for call in self._parser.calls if call.is_whole or sends_parts]
        for index, call in enumerate(ready[first : self._most_calls], first):
            if index == len(sent):
                calls.append({"index": index} | _head(call))
                sent.append(0)
            elif more := "".join(call.arguments[sent[index] :]):
                calls.append({"index": index, "function": {"arguments": more}})
            sent[index] = len(call.arguments)
        return self._texts() | self._field(calls)

    def _texts(self) -> Json:
        texts = {}
        for name, parts in zip(
            self._sent, (self._parser.reasoning, self._parser.content), strict=True
        ):
            texts[name], self._sent[name] = "".join(parts[self._sent[name] :]), len(parts)
        return {name: text for name, text in texts.items() if text}

    def _field(self, calls: list[Json]) -> Json:
        if not calls:
            return {}
        return {"function_call": calls[0]["function"]} if self._is_legacy else {"tool_calls": calls}


def _head(call: ParsedCall) -> Json:
    return {
        "id": secrets.token_hex(5)[:9],  # Mistral's templates insist on nine characters
        "type": "function",
        "function": {"name": call.name, "arguments": "".join(call.arguments)},
    }
