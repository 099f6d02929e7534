"""llama-server's own /completion."""

from pykls.server.dialects.dialect import (
    AnswerEnd,
    Dialect,
    EventSummary,
    MessagePart,
    RetryRequest,
    count_in,
    least_logprob,
    merge,
    text_parts,
)
from pykls.server.dialects.framing import Json
from pykls.server.dialects.openai import TextDialect


class CompletionDialect(TextDialect):
    """Its requests are those of a text completion."""

    last_frame = b""

    def probe(self, question: str) -> Dialect | None:
        text = super().probe(question)
        return text and CompletionDialect(self.path, text.body)

    def _changes(self, retry: RetryRequest) -> Json:
        return super()._changes(retry) | ({"n_probs": 1} if retry.logprobs else {})

    def read(self, event: Json) -> EventSummary:
        parts = text_parts(None, event.get("content"))
        prompt = count_in(event, "tokens_evaluated")
        if not event.get("stop"):
            scored = {"logprobs": event.get("completion_probabilities")}
            return EventSummary(parts, None, prompt, logprob=least_logprob(scored))
        finish = "length" if event.get("stop_type") == "limit" else "stop"
        return EventSummary(parts, finish, prompt, count_in(event, "tokens_predicted"))

    def adopt(self, event: Json) -> Json:
        return event | {"stop": False}

    def fold(self, event: Json) -> None:
        merge(self._whole, event, frozenset({"content"}))

    def whole(self) -> Json:
        return self._whole | ({} if self.body.get("return_tokens") else {"tokens": []})

    def events_of(self, part: MessagePart) -> list[Json]:
        return [{"index": 0, "content": part.text, "stop": False}]

    def ending(self, outcome: AnswerEnd) -> list[Json]:
        last = {"index": 0, "content": "", "stop": True, "stopping_word": "", "truncated": False}
        last["stop_type"] = "limit" if outcome.reason == "length" else "eos"
        last["tokens_predicted"] = outcome.completion_tokens
        return [last | {"tokens_evaluated": outcome.prompt_tokens}]
