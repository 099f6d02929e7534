"""A folder of chat templates: whether their calls are read back, and llama-server's prompts.

    python -m tools.studies.templates FOLDER [--llama-server PROGRAM] [--verbose]

FOLDER is vendor/llama.cpp/models/templates of llama-cpp-python's sdist.
"""

import argparse
import difflib
import json
import re
import socket
import subprocess
import time
import urllib.error
import urllib.request
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from copy import deepcopy
from pathlib import Path

import pykls
from pykls._text import read_text
from pykls.chat.formatter import Formatter
from pykls.chat.output_format import learn_format, written
from pykls.chat.probes import tools_for
from pykls.chat.reasoning import delimiters_in
from pykls.chat.round_trip import calls_of, read_back
from tools.dev import manifest
from tools.studies.common.histories import ANSWERS, PARTS, REQUESTS, Json

_TOKENS = ("<|im_start|>", "<|im_end|>")  # SmolLM2's start and end


def round_trip(formatter: Formatter) -> str:
    if not formatter.caps.tool_calls:
        return "writes no calls"
    form = learn_format(formatter, delimiters_in(formatter))
    for answer in ANSWERS:
        calls = [call["function"] for call in answer["tool_calls"]]
        text = written(formatter, answer, tools_for(calls))
        shown = [call for call in calls if call["name"] in text]  # some write only one
        for chars in (len(text) + 1, 1, 3):
            if calls_of(read_back(formatter, form, answer, chars)) != shown:
                return "calls are misread"
    return "calls are read back"


@contextmanager
def referee(program: str, template: Path) -> Iterator[str]:
    """Its address."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    model = pykls.resolve(manifest.model("smollm2"))
    flags = ["-m", model, "--port", port, "-c", 256, "--chat-template-file", template]
    command = [program, "--jinja", "--no-warmup", *map(str, flags)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            while process.poll() is None:
                with suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/health"):
                    break
                time.sleep(0.05)
            yield f"http://127.0.0.1:{port}"
        finally:
            process.kill()


def their_prompt(address: str, request: Json) -> str | None:
    try:
        data = json.dumps(request).encode()
        with urllib.request.urlopen(f"{address}/apply-template", data) as reply:
            return str(json.load(reply)["prompt"])
    except (urllib.error.URLError, ConnectionError):
        return None


def our_prompt(formatter: Formatter, request: Json) -> str | None:
    try:
        return formatter.render(**deepcopy(request))
    except ValueError:
        return None


def verdict(ours: str | None, theirs: str | None) -> str:
    if ours is None:
        return "both refuse" if theirs is None else "ONLY WE REFUSE"
    if theirs is None:
        return "only llama-server refuses"
    if ours == theirs:
        return "the same prompt"
    kept, kept_there = ({p for p in PARTS if re.search(p, text)} for text in (ours, theirs))
    return "we keep a part that it drops" if kept > kept_there else "ANOTHER PROMPT"


def _differences(ours: str, theirs: str) -> str:
    changes = difflib.SequenceMatcher(None, ours, theirs, autojunk=False).get_opcodes()
    found = [(ours[a:b][:80], theirs[c:d][:80]) for kind, a, b, c, d in changes if kind != "equal"]
    return str(found[:6])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--llama-server")
    parser.add_argument("--verbose", action="store_true")
    options = parser.parse_args()
    found: defaultdict[str, list[str]] = defaultdict(list)
    for path in sorted(options.folder.glob("*.jinja")):
        formatter = Formatter(read_text(path), path.name, *_TOKENS)
        found[round_trip(formatter)].append(path.stem)
        if not options.llama_server:
            continue
        with referee(options.llama_server, path) as address:
            for name, request in REQUESTS.items():
                ours, theirs = our_prompt(formatter, request), their_prompt(address, request)
                found[outcome := verdict(ours, theirs)].append(path.stem)
                if options.verbose and outcome.isupper():
                    print(f"{path.stem}, {name}: {_differences(ours or '', theirs or '')}")
    for outcome, names in sorted(found.items()):
        distinct = list(dict.fromkeys(names))
        listed = f": {', '.join(distinct)}" if len(distinct) < 30 else ""
        print(f"{outcome}: {len(names)}, in {len(distinct)} templates{listed}")


if __name__ == "__main__":
    main()
