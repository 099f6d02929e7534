"""Tokens a second through `pykls serve` and llama-cpp-python's server, and overlapping streams.

python -m tools.bench.server PROMPTS.jsonl
"""

import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import openai

import pykls
from tools.bench.paired import paired_parser, read_questions, speed_ratio
from tools.bench.serving import server


def ask(client: openai.OpenAI, stream: bool, tokens: int, question: str) -> tuple[str, Any]:
    """The text, and the last response or chunk."""
    response: Any = client.chat.completions.create(
        model="any",
        messages=[{"role": "user", "content": question}],
        temperature=0.8,
        seed=1,
        max_tokens=tokens,
        stream=stream,
        extra_body={"repeat_penalty": 1.0},
    )
    if not stream:
        return response.choices[0].message.content, response
    chunks = list(response)
    text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    return text, chunks[-1] if chunks else None


def compare(stock: openai.OpenAI, ours: openai.OpenAI, questions: list[str], tokens: int) -> None:
    for stream in (False, True):
        rows = []
        for index, question in enumerate(questions):
            seconds, answers = {}, {}
            for client in (stock, ours) if index % 2 else (ours, stock):
                start = time.perf_counter()
                answers[client] = ask(client, stream, tokens, question)
                seconds[client] = time.perf_counter() - start
            report = answers[ours][1].pykls
            if answers[ours][0] == answers[stock][0] and not report["alarms"]:
                rows.append((report["decoded_tokens"], seconds[stock], seconds[ours]))
        print(f"{'streamed' if stream else 'whole'}: {speed_ratio(rows)}", flush=True)


def main() -> None:
    parser = paired_parser(__doc__)
    parser.add_argument("--answers", type=int, default=20)
    parser.add_argument("--tokens", type=int, default=128)
    options = parser.parse_args()
    path, threads, layers = pykls.resolve(options.model), options.threads, options.gpu_layers
    questions = read_questions(options.prompts)[: options.answers]
    same_settings = [
        *("--n_ctx", 2048, "--n_threads", threads, "--n_threads_batch", threads),
        *("--n_gpu_layers", layers, "--logits_all", False, "--verbose", False),
    ]
    with (
        server("llama_cpp.server", "--model", path, *same_settings) as stock,
        server("pykls", "serve", path, "-c", 2048, "-t", threads, "-ngl", layers) as ours,
    ):
        compare(stock, ours, questions, options.tokens)
        for name, client in (("stock", stock), ("pykls", ours)):
            with ThreadPoolExecutor(8) as pool:
                ends = [end for _, end in pool.map(partial(ask, client, True, 64), questions[:8])]
            whole = sum(bool(end and end.choices[0].finish_reason) for end in ends)
            print(f"{name}: {whole} of {len(ends)} overlapping streams arrive whole")


if __name__ == "__main__":
    main()
