"""Pairs stock's answers with pykls's on a set of prompts, and counts runaways.

    python tools/study_runaways.py PROMPTS.jsonl --answers answers.jsonl

PROMPTS has FastChat's format, as MT-Bench and the Vicuna questions do: one object a line, whose
`turns` begins with the question. Each answer is saved as it comes, so a run can be resumed.
"""

import json
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from judge import is_degenerate
from paired import load_pair, paired_parser, read_questions, text_of
from tqdm import tqdm

_SETTINGS: dict[str, Any] = {"temperature": 0, "max_tokens": 640}
_GUARDED_WAYS = ("whole", "streamed", "events")
_Z_95 = 1.96

Row = dict[str, Any]


def answer_all_ways(stock: Any, ours: Any, question: str) -> Row:
    # A warm cache changes the last bits of logits, so every answer starts from an empty one.
    stock.reset()
    response: Any = stock.create_chat_completion(
        [{"role": "user", "content": question}], **_SETTINGS
    )
    text, tokens = (
        response["choices"][0]["message"]["content"],
        response["usage"]["completion_tokens"],
    )
    row: Row = {"question": question, "stock": {"text": text, "tokens": tokens}}
    for way in _GUARDED_WAYS:
        ours.reset()
        text = text_of(ours, question, way, _SETTINGS)
        row[way] = {"text": text, **asdict(ours.last_report)}
    return row


def share(hits: Sequence[bool]) -> str:
    """With Wilson's 95% interval."""
    count, total = sum(hits), len(hits)
    if not total:
        return "none"
    centre = (count + _Z_95**2 / 2) / (total + _Z_95**2)
    radius = _Z_95 * math.sqrt(count * (total - count) / total + _Z_95**2 / 4) / (total + _Z_95**2)
    low, high = max(0, centre - radius), centre + radius
    return f"{count}/{total} = {count / total:.0%} ({low:.0%} to {high:.0%})"


def summarise(rows: list[Row]) -> None:
    runaways = [row for row in rows if is_degenerate(row["stock"]["text"])]
    others = [row for row in rows if row not in runaways]
    print(f"{len(rows)} prompts; stock runs away on {len(runaways)}")
    for way in ("whole", "streamed"):
        answers = [row[way] for row in runaways]
        clean = [not is_degenerate(answer["text"]) for answer in answers]
        ended = [ok and a["stop_cause"] == "eos" for ok, a in zip(clean, answers, strict=True)]
        changed = [row[way]["text"] != row["stock"]["text"] for row in others]
        quiet = [row for row in rows if not row[way]["alarms"]]
        same = [row[way]["text"] == row["stock"]["text"] for row in quiet]
        print(f"\n{way}")
        print("  runaways that the model now ends itself, with no loop:", share(ended))
        print("  runaways with no loop left, however they end:", share(clean))
        print("  how they end:", dict(Counter(answer["stop_cause"] for answer in answers)))
        print("  other answers changed:", share(changed))
        print(f"  answers with no alarm that equal stock's: {sum(same)}/{len(same)}")
        print(f"  tokens decoded: {sum(row[way]['decoded_tokens'] for row in rows):,}")
    equal = sum(row["events"]["text"] == row["whole"]["text"] for row in rows)
    print(f"\nevents, with retractions applied, equal the whole answer: {equal}/{len(rows)}")
    print(f"tokens that stock decoded: {sum(row['stock']['tokens'] for row in rows):,}")


def main() -> None:
    parser = paired_parser(__doc__)
    parser.add_argument("--answers", type=Path, required=True, help="a JSON Lines file to fill")
    options = parser.parse_args()

    stock, ours = load_pair(options)
    options.answers.touch()
    saved = map(json.loads, options.answers.read_bytes().splitlines())
    rows = {row["question"]: row for row in saved}
    questions = read_questions(options.prompts)
    for question in tqdm([each for each in questions if each not in rows], disable=None):
        rows[question] = answer_all_ways(stock, ours, question)
        with options.answers.open("a", encoding="utf-8") as file:
            print(json.dumps(rows[question]), file=file)
    summarise([rows[question] for question in questions])


if __name__ == "__main__":
    main()
