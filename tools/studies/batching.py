"""Whether 32 mixed requests at once get the text and the logprobs that each gets alone.

    python -m tools.studies.batching PROMPTS.jsonl [--no-exact]

Eight more clients leave half way. The answers alone come from a server with one slot.
"""

import random
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import openai

import pykls
from tools.bench.paired import paired_parser, read_questions
from tools.bench.serving import server

_REQUESTS, _LEAVING = 32, 8
_KINDS: list[dict[str, Any]] = [
    {"temperature": 0, "max_tokens": 420, "extra_body": {"guard": {"sensitivity": 6}}},
    {"temperature": 0.9, "max_tokens": 120},
    {"temperature": 1.1, "max_tokens": 40, "n": 2, "frequency_penalty": 0.5},
    {"temperature": 0.7, "max_tokens": 60, "response_format": {"type": "json_object"}},
    {"temperature": 0, "max_tokens": 420, "extra_body": {"guard": {"sensitivity": 10}}},
    {"temperature": 0.8, "max_tokens": 80, "stop": [".\n"]},
    {"temperature": 0.8, "max_tokens": 8, "echo": True},
]


def answer(client: openai.OpenAI, job: tuple[int, str]) -> list[Any] | None:
    """Each choice's parts, and the reports. None if this client leaves."""
    number, question = job
    leaves = number >= _REQUESTS
    options: dict[str, Any] = _KINDS[0 if leaves else number % len(_KINDS)] | {
        "model": "any",
        "seed": number,
    }
    options["stream"] = leaves or number % 2 == 1
    reply: Any
    if "echo" in options:
        reply = client.completions.create(prompt=question, logprobs=2, **options)
    else:
        messages: Any = [{"role": "user", "content": question}]
        reply = client.chat.completions.create(
            messages=messages, logprobs=True, top_logprobs=2, **options
        )
    if leaves:
        list(zip(range(number - _REQUESTS + 2), reply, strict=False))
        reply.close()
        return None
    parts = [
        each.model_dump(include={"choices", "pykls"})
        for each in (reply if options["stream"] else [reply])
    ]
    return sorted(parts, key=lambda part: part["choices"][0]["index"])


def main() -> None:
    parser = paired_parser(__doc__)
    parser.add_argument("--slots", type=int, default=_REQUESTS)
    parser.add_argument("--no-exact", action="store_true", help="for a control")
    options = parser.parse_args()
    jobs = list(enumerate(read_questions(options.prompts)[: _REQUESTS + _LEAVING]))
    random.Random(0).shuffle(jobs)
    command = ["pykls", "serve", pykls.resolve(options.model), "-t", options.threads]
    command += ["-ngl", options.gpu_layers, *([] if options.no_exact else ["--exact"])]
    with server(*command, "-np", options.slots) as client, ThreadPoolExecutor(len(jobs)) as pool:
        together = [each for each in pool.map(partial(answer, client), jobs) if each]
    with server(*command, "-np", 1) as client:
        alone = [answer(client, job) for job in jobs if job[0] < _REQUESTS]
    equal = sum(one == other for one, other in zip(together, alone, strict=True))
    rewound = sum(parts[-1]["pykls"]["discarded_tokens"] > 0 for parts in together)
    print(
        f"{equal} of {len(alone)} equal; {rewound} were rewound, and {_LEAVING} more clients left"
    )


if __name__ == "__main__":
    main()
