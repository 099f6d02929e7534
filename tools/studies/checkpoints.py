"""Tokens that a hybrid model reads again at each turn, and after a rewind of 100 tokens.

    python -m tools.studies.checkpoints HYBRID.gguf

The template trims earlier replies, so each prompt parts from the cache as dropped reasoning does.
"""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import llama_cpp
from llama_cpp.llama_chat_format import Jinja2ChatFormatter

from pykls.backend.log import quiet_log
from pykls.chat.conversation import Conversation
from pykls.chat.model import ChatModel, ModelSettings
from pykls.gguf.shards import open_model
from pykls.sampling.params import SamplingParams

_TURNS, _REPLY_TOKENS, _REWIND, _CONTEXT = 10, 300, 100, 8192
_TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content[:200] }}\n{% endfor %}assistant: "


def converse(name: str, ask: Callable[[str], tuple[int, int]]) -> None:
    """`ask` gives the prompt's tokens, and how many of them were read."""
    counts = [ask(f"Tell me story number {turn}.") for turn in range(1, _TURNS + 1)]
    reads = [read for _, read in counts]
    print(f"{name} reads {reads} tokens a turn; the last prompt has {counts[-1][0]}")


def with_stock(path: Path) -> None:
    handler = Jinja2ChatFormatter(_TEMPLATE, "</s>", "").to_chat_handler()
    llm = llama_cpp.Llama(str(path), n_ctx=_CONTEXT, chat_handler=handler, verbose=False)
    messages: list[Any] = []

    def ask(question: str) -> tuple[int, int]:
        messages.append({"role": "user", "content": question})
        with mock.patch.object(llm, "eval", wraps=llm.eval) as evaluate:
            response: Any = llm.create_chat_completion(
                messages, max_tokens=_REPLY_TOKENS, logit_bias={llm.token_eos(): -100}
            )
        messages.append(response["choices"][0]["message"])
        return response["usage"]["prompt_tokens"], len(evaluate.call_args_list[0].args[0])

    converse("stock", ask)


def with_pykls(path: Path) -> None:
    llm = ChatModel(open_model(path), ModelSettings(_CONTEXT, template=(_TEMPLATE, "of the study")))
    llm.is_guarded = False
    sampling = SamplingParams(logit_bias={llm.vocab.eos: -100})
    conversation = Conversation(llm, None, sampling, _REPLY_TOKENS, print)

    def ask(question: str) -> tuple[int, int]:
        list(conversation.ask(question))
        trace = conversation.trace
        assert trace is not None
        return trace.prompt_tokens, trace.prompt_tokens - (trace.cached_tokens or 0)

    converse("pykls", ask)
    (slot,) = llm.engine._scheduler._idle
    kept = slot.tokens[:-_REWIND]
    slot.seek(kept)
    print(
        f"a rewind of {_REWIND} tokens, to {len(kept)}, reads {len(kept) - len(slot.tokens)} again"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", type=Path)
    path = parser.parse_args().model
    with quiet_log():
        with_stock(path)
        with_pykls(path)


if __name__ == "__main__":
    main()
