"""Tokens that a hybrid model reads again at each turn, and after a rewind of 100 tokens.

    python -m tools.studies.checkpoints HYBRID.gguf

The template trims earlier replies, so each prompt parts from the cache as dropped reasoning does.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import llama_cpp
import numpy as np

from pykls.chat.model import ChatModel
from pykls.engine.slot import CachedModel

_TURNS, _REPLY_TOKENS, _REWIND = 10, 300, 100
_TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content[:200] }}\n{% endfor %}assistant: "


def counting(llm: Any) -> list[int]:
    counts: list[int] = []
    evaluate = llm.eval

    def counted(tokens: Sequence[int]) -> None:
        counts.append(len(tokens))
        evaluate(tokens)

    llm.eval = counted
    return counts


def converse(name: str, llm: Any) -> list[int]:
    counts, prompts = counting(llm), []
    messages = []
    for turn in range(1, _TURNS + 1):
        messages.append({"role": "user", "content": f"Tell me story number {turn}."})
        counts.clear()
        response = llm.create_chat_completion(
            messages, max_tokens=_REPLY_TOKENS, seed=turn, logit_bias={llm.token_eos(): -100}
        )
        messages.append(response["choices"][0]["message"])
        prompts.append(sum(counts) - response["usage"]["completion_tokens"] + 1)
    print(f"{name} reads {prompts} tokens a turn; the last prompt has", end=" ")
    print(response["usage"]["prompt_tokens"])
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", type=Path)
    path = parser.parse_args().model
    settings: dict[str, Any] = {"n_ctx": 8192, "n_threads": 1, "n_threads_batch": 1}
    ours = ChatModel(path, guard=False, verbose=False, **settings)
    ours.use_template(_TEMPLATE, "of this study")
    stock = llama_cpp.Llama(str(path), chat_handler=ours.chat_handler, verbose=False, **settings)
    converse("stock", stock)
    counts = converse("pykls", ours)
    counts.clear()
    kept = np.array(ours.input_ids[: ours.n_tokens - _REWIND])
    CachedModel(ours, ours._checkpoints).logits_after(kept)
    print(f"a rewind of {_REWIND} tokens, to {len(kept)}, reads {sum(counts)} again")


if __name__ == "__main__":
    main()
