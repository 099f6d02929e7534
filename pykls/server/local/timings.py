"""A request's tokens and times, under OpenAI's and llama-server's names."""

from dataclasses import dataclass

from pykls.engine.trace import DecodeTrace
from pykls.server.dialects.framing import Json


@dataclass
class Timings:
    """The sums over its choices."""

    cache_n: int = 0
    prompt_n: int = 0  # those that were not cached
    prompt_ms: float = 0.0
    predicted_n: int = 0
    predicted_ms: float = 0.0
    draft_n: int = 0
    draft_n_accepted: int = 0
    reasoning_n: int = 0  # of those predicted
    _steps: int = 0  # in `predicted_ms`, which begins at the first token

    def add(self, trace: DecodeTrace, with_prompt: bool) -> None:
        if with_prompt:
            self.cache_n += trace.cached_tokens or 0
            self.prompt_n += trace.prompt_tokens - (trace.cached_tokens or 0)
            self.prompt_ms += 1000 * max(trace.prefilled - trace.started, 0)
        self.predicted_n += trace.answer.n_tokens
        self.predicted_ms += 1000 * (trace.ended - trace.prefilled)
        self.reasoning_n += trace.answer.reasoning_tokens
        self.draft_n += trace.drafted
        self.draft_n_accepted += trace.accepted
        self._steps += max(len(trace.answer) - 1, 0)

    def usage(self) -> Json:
        prompt = self.cache_n + self.prompt_n
        return {
            "prompt_tokens": prompt,
            "completion_tokens": self.predicted_n,
            "total_tokens": prompt + self.predicted_n,
            "prompt_tokens_details": {"cached_tokens": self.cache_n},
            "completion_tokens_details": {"reasoning_tokens": self.reasoning_n},
        }

    def as_json(self) -> Json:
        drafts = {"draft_n": self.draft_n, "draft_n_accepted": self.draft_n_accepted}
        return {
            "cache_n": self.cache_n,
            "prompt_n": self.prompt_n,
            "prompt_ms": self.prompt_ms,
            "prompt_per_second": _rate(self.prompt_n, self.prompt_ms),
            "predicted_n": self.predicted_n,
            "predicted_ms": self.predicted_ms,
            "predicted_per_second": _rate(self._steps, self.predicted_ms),
            **(drafts if self.draft_n else {}),
        }

    def __str__(self) -> str:
        return (
            "prompt: {cache_n} cached, {prompt_n} read at {prompt_per_second:.1f}/s; "
            "answer: {predicted_n} tokens at {predicted_per_second:.1f}/s"
        ).format_map(self.as_json())


def _rate(count: int, milliseconds: float) -> float:
    return 1000 * count / milliseconds if milliseconds else 0.0
