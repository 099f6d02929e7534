"""The same answers in exact mode with and without speculation: their tokens, and their times.

python -m tools.studies.speculation MODEL.gguf edits|prose|all --prompts FILE... --saved FILE
"""

from collections.abc import Callable
from contextlib import closing
from itertools import zip_longest
from typing import Any

from pykls.backend.log import quiet_log
from pykls.chat.model import ChatModel
from pykls.engine.sequence import Sequence
from tools.studies.common import answering
from tools.studies.common.proportions import ratio
from tools.studies.common.saved import Row, Saved


def timed(model: ChatModel, sequence: Sequence, clock: Callable[[], float]) -> tuple[float, float]:
    """The seconds up to its first token, and from there on."""
    start, first = clock(), None
    while not sequence.is_finished:
        model.engine.step()
        list(sequence.events())
        first = first or (clock() if sequence.trace.prefilled else None)
    assert first
    return first - start, clock() - first


def compare(model: ChatModel, question: str, number: int, options: Any) -> Row:
    """The first of the two reads the prompt for both, and they take turns at being first."""
    sequences, seconds = {}, {}
    order = (False, True) if number // 2 % 2 else (True, False)
    for speculate in order:
        sequences[speculate] = answering.start_answer(
            model, question, number, options.max_tokens, speculate=speculate
        )
        seconds[speculate] = timed(
            model, sequences[speculate], answering.clock_for(options.threads)
        )
    plain, fast = sequences[False], sequences[True]
    return {
        "same": (plain.answer.tokens, plain.report()) == (fast.answer.tokens, fast.report()),
        "tokens": plain.report().decoded_tokens,
        "alarms": len(plain.trace.alarms),
        "drafted": fast.trace.drafted,
        "accepted": fast.trace.accepted,
        "prompt": seconds[order[0]][0],
        "plain": seconds[False][1],
        "fast": seconds[True][1],
        "text": plain.answer.final_text,
    }


def report(rows: list[Row]) -> None:
    total = {name: sum(row[name] for row in rows) for name in rows[0] if name != "text"}
    speed = ratio(*([row[name] for row in rows] for name in ("plain", "fast")))
    prompt, plain, fast, tokens = (total[name] for name in ("prompt", "plain", "fast", "tokens"))
    print(f"The same tokens and report in {total['same']} of {len(rows)} answers.")
    print(f"{tokens:,} tokens and {total['alarms']} alarms; ", end="")
    print(f"{total['accepted']:,} of {total['drafted']:,} drafted tokens were accepted.")
    print(f"Decoding: {tokens / plain:.1f} tokens a second without, {tokens / fast:.1f} with;")
    print(f"a ratio of {speed}.", end=" ")
    print(f"With the prompt's time: {(prompt + plain) / (prompt + fast):.2f}x.")


def main() -> None:
    parser = answering.common_parser(__doc__)
    parser.add_argument("kind", choices=["edits", "prose", "all"])
    options = parser.parse_args()
    categories = answering.PROSE if options.kind == "prose" else None
    asked = answering.questions(options.prompts, categories)
    if options.kind == "edits":
        asked = answering.edits()
    elif options.kind == "all":
        mixed = zip_longest(*(asked[at::4] for at in range(4)), answering.edits())
        asked = [question for group in mixed for question in group if question]
    if not asked:
        parser.error(f"{options.kind} needs --prompts")
    saved = Saved(options.saved, options.model.name, options.max_tokens, options.threads)
    asked = asked[: options.answers]
    missing = [each for each in enumerate(asked) if not saved.get(*each)]
    with quiet_log(), closing(answering.load_exact(options)) as model:
        for number, question in answering.within(options.seconds, missing):
            saved.put(compare(model, question, number, options), number, question)
    rows = [row for each in enumerate(asked) if (row := saved.get(*each))]
    if rows:
        report(rows)
    raise SystemExit(not all(row["same"] for row in rows))


if __name__ == "__main__":
    main()
