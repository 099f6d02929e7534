"""The other APIs: each request is read as OpenAI's, and its answer is written back."""

from collections.abc import Callable, Iterator
from contextlib import closing
from typing import Any

from pykls.server.dialects.anthropic import MessagesDialect
from pykls.server.dialects.dialect import MISSHAPEN, AnswerEnd, Dialect
from pykls.server.dialects.framing import Json
from pykls.server.dialects.openai import ChatDialect, TextDialect
from pykls.server.errors import ApiError
from pykls.server.local.chat import ChatCompletion
from pykls.server.local.completions import TextCompletion
from pykls.server.local.served import Served
from pykls.server.local.worker import Work

# Only OpenAI's own shapes have a place for what these ask for.
_UNTRANSLATED = ("logprobs", "top_logprobs", "receipt", "echo", "functions")


def _read(new_dialect: Callable[[Any], Dialect], given: Any) -> tuple[Dialect, Json]:
    try:
        dialect = new_dialect(given)
        body = dialect.as_openai()
    except KeyError as error:
        raise ApiError(400, f"the field {error} is missing") from None
    except MISSHAPEN as error:
        raise ApiError(
            400, f"a message, a tool or an option has the wrong shape: {error}"
        ) from None
    several = [name for name in ("n", "n_cmpl") if body.get(name) not in (None, 1)]
    if asked := [*several, *filter(body.get, _UNTRANSLATED)]:
        raise ApiError(400, f"{asked[0]} needs the route /v1/chat/completions")
    body["stream"], body["stream_options"] = dialect.is_streamed, {"include_usage": True}
    return dialect, body


def count_tokens(served: Served, given: Any) -> Json:
    _, body = _read(lambda body: MessagesDialect("", body), given)
    return {"input_tokens": len(ChatCompletion(served, body).turn.prompt)}


def translated(new_dialect: Callable[[Any], Dialect], served: Served, given: Any) -> Work:
    dialect, body = _read(new_dialect, given)
    if dialect.only_loads:
        loaded = dialect.ending(AnswerEnd("load", 0, 0, 0, 0, 0))
        return (each for each in loaded)
    served.ignores(f"tools of the type {each}" for each in dialect.unoffered_tools)
    is_chat, body = "messages" in body, {"n_predict": served.max_tokens or -1} | body
    completion = (ChatCompletion if is_chat else TextCompletion)(served, body)
    work, reader = completion.results(), (ChatDialect if is_chat else TextDialect)("", body)
    last: Json = {}  # the latest of each field

    def events() -> Iterator[Json | None]:
        yield from dialect.opening(served.name, completion.n_prompt)
        for result in work:
            if result is None:
                yield None
                continue
            last.update(result, **next(iter(result["choices"]), {}))
            for part in reader.read(result).parts:
                yield from dialect.events_of(part)
        ending = dialect.ending(_outcome(last))
        finishing = next(each for each in ending if dialect.read(each).finish)
        for each in ending:
            is_due = each is finishing and dialect.is_streamed
            yield dialect.with_report(each, last["pykls"]) if is_due else each

    def results() -> Work:
        with closing(work):
            for event in events():
                if event is None or dialect.is_streamed:
                    yield event
                if event and (dialect.repeats_text_at_end or not dialect.is_streamed):
                    dialect.fold(event)
        if not dialect.is_streamed:
            yield dialect.whole() | {"pykls": last["pykls"]}

    return results()


def _outcome(last: Json) -> AnswerEnd:
    usage, timings = last["usage"], last["timings"]
    return AnswerEnd(
        last["finish_reason"],
        usage["prompt_tokens"],
        usage["completion_tokens"],
        usage["completion_tokens_details"]["reasoning_tokens"],
        (timings["prompt_ms"] + timings["predicted_ms"]) / 1000,
        timings["prompt_ms"] / 1000,
        timings["cache_n"],
        last.get("stop_reason"),
    )
