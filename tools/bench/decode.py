"""Tokens a second of pykls with the guard on, beside stock, on answers that raise no alarm.

python -m tools.bench.decode PROMPTS.jsonl

With --model naming a calibrated file, its filter is on too.
"""

import time

import llama_cpp

import pykls
from tools.bench.paired import load_pair, paired_parser, read_questions, speed_ratio, text_of


def measure(
    stock: llama_cpp.Llama, ours: pykls.Llama, questions: list[str], way: str, tokens: int
) -> None:
    rows = []
    for seed, question in enumerate(questions):
        settings = {"temperature": 0.8, "seed": seed, "max_tokens": tokens}
        seconds, lengths = {}, set()
        for llm in (stock, ours) if seed % 2 else (ours, stock):
            llm.reset()
            start = time.perf_counter()
            text_of(llm, question, way, settings)
            seconds[llm] = time.perf_counter() - start
            lengths.add(llm.n_tokens)
        assert ours.last_report is not None
        # With a filter the answers differ, and only those of one length can be compared.
        if not ours.last_report.alarms and len(lengths) == 1:
            rows.append((ours.last_report.decoded_tokens, seconds[stock], seconds[ours]))

    print(f"{way}: {speed_ratio(rows)}")


def main() -> None:
    parser = paired_parser(__doc__)
    parser.add_argument("--answers", type=int, default=40)
    parser.add_argument("--tokens", type=int, default=128)
    options = parser.parse_args()

    stock, ours = load_pair(options)
    for way in ("whole", "streamed"):
        measure(
            stock, ours, read_questions(options.prompts)[: options.answers], way, options.tokens
        )


if __name__ == "__main__":
    main()
