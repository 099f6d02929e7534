"""Times every feature through each interface, on a small and a large input, beside its peer.

    python -m tools.bench.all TEXT [--only PATTERN] [--saved FILE]

Rows that the saved file has are not timed again, unless --only names them.
"""

import argparse
import itertools
import json
import re
import statistics
import sys
import tempfile
import time
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any

from tools.bench.cases import Bench, Case, Clock, EndedEarly, cpu_seconds
from tools.dev import manifest

_GROWTH = 10


def measure(case: Case, size: int, seconds: float) -> dict[str, float]:
    """Medians over the rounds that fit in `seconds`. In a round, both sides get the same input."""
    sides = [case.ours, *([case.theirs] if case.theirs else [])]
    rounds: list[list[float]] = []
    first = zlib.crc32(f"{case.name} {size}".encode()) % 10**6  # so no server has cached its inputs
    for turn in itertools.count(first):
        if sum(map(sum, rounds)) > seconds:
            break
        with suppress(EndedEarly):
            order = 1 if len(rounds) % 2 else -1
            rounds.append([side(size, turn) for side in sides[::order]][::order])
        if turn == first + 50 and not rounds:
            raise SystemExit(f"{case.name}: the model writes no answer of {size} tokens")
    result = {"size": size, "seconds": statistics.median(each[0] for each in rounds)}
    if case.theirs:
        result["ratio"] = statistics.median(theirs / ours for ours, theirs in rounds)
    return {name: round(value, 4) for name, value in result.items()} | {"rounds": len(rounds)}


def table(rows: dict[str, Any]) -> str:
    lines = ["| Case | Input | Peer | Seconds | Speed over the peer's | Growth |", "|---" * 6 + "|"]
    for name, row in rows.items():
        small, large = both = row["small"], row["large"]
        sizes = f"{small['size']:,}; {large['size']:,} {row['unit']}"
        seconds = "; ".join(f"{each['seconds']:.3g}" for each in both)
        ratios = [round(each["ratio"], 2) for each in both if "ratio" in each]
        speeds = "; ".join(f"**{each:.2f}**" if each < 0.97 else f"{each:.2f}" for each in ratios)
        growth = large["seconds"] / small["seconds"]
        lines.append(f"| {name} | {sizes} | {row['peer']} | {seconds} | {speeds} | {growth:.1f} |")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", type=Path, help="prose, from which the inputs are cut")
    parser.add_argument("--model", default=manifest.repository("smollm2"), help="of safetensors")
    parser.add_argument("--only", help="a regular expression for the rows to time")
    parser.add_argument("--saved", type=Path, default=Path("build/speed.json"))
    parser.add_argument("--seconds", type=float, default=5, help="for a row's large input")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--work", type=Path, help="a folder that keeps the models between runs")
    parser.add_argument("--cpu-time", action="store_true", help="for one thread on a busy machine")
    options = parser.parse_args()
    if options.cpu_time:
        Clock.read = cpu_seconds
    rows = json.loads(options.saved.read_bytes()) if options.saved.exists() else {}
    options.saved.parent.mkdir(parents=True, exist_ok=True)
    with (
        tempfile.TemporaryDirectory() as scratch,
        Bench(options.model, options.text, options.threads, options.work or Path(scratch)) as bench,
    ):
        cases = bench.cases()
        for case in cases:
            if re.search(options.only, case.name) if options.only else case.name not in rows:
                start, small = time.monotonic(), measure(case, case.size, options.seconds / 2)
                large = measure(case, case.size * _GROWTH, options.seconds)
                row = {"unit": case.unit, "peer": case.peer, "small": small, "large": large}
                print(f"{case.name}: {time.monotonic() - start:.0f} s", file=sys.stderr)
                rows[case.name] = row
                rows = {each.name: rows[each.name] for each in cases if each.name in rows}
                lines = (f"{json.dumps(name)}: {json.dumps(each)}" for name, each in rows.items())
                options.saved.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    print(table(rows))


if __name__ == "__main__":
    main()
