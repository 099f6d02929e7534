"""Questions for the studies of speculation and receipts, and their timed answers."""

import argparse
import inspect
import time
from collections.abc import Callable, Iterable, Iterator
from importlib import import_module
from pathlib import Path
from typing import TypeVar

from pykls.chat.model import ChatModel, ModelSettings
from pykls.engine.sequence import Sequence
from pykls.gguf.shards import open_model
from pykls.sampling.params import SamplingParams
from tools.studies.common.saved import read_lines

_Item = TypeVar("_Item")

PROSE = ("writing", "roleplay", "generic", "knowledge", "humanities", "common-sense")
_MODULES = ("calendar", "difflib", "shutil", "statistics", "mimetypes", "smtplib", "tarfile", "pdb")
_FUNCTION_CHARS = range(500, 900)
_EDITS = (
    "Rename the argument `{argument}` to `source`",
    "Add type hints to the signature",
    "Add a line at the start of the body that prints `{argument}`",
    "Raise a ValueError first if `{argument}` is None",
)


def common_parser(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description.splitlines()[0])
    parser.add_argument("model", type=Path)
    parser.add_argument("--prompts", type=Path, nargs="+", default=[], help="in FastChat's format")
    parser.add_argument("--saved", type=Path, required=True, help="rows so far, to resume from")
    parser.add_argument("--answers", type=int, default=200)
    parser.add_argument("--max-tokens", type=int, default=256)
    parser.add_argument("--threads", type=int, default=1, help="with 1, CPU time is measured")
    parser.add_argument("--seconds", type=float, default=100, help="start no answer after this")
    return parser


def clock_for(threads: int) -> Callable[[], float]:
    """CPU time is fair on a busy machine, but counts the spinning of ggml's other threads."""
    return time.process_time if threads == 1 else time.perf_counter


def within(seconds: float, items: Iterable[_Item]) -> Iterator[_Item]:
    end = time.monotonic() + seconds
    for item in items:
        if time.monotonic() > end:
            print("Out of time; the same command goes on from here.")
            return
        yield item


def questions(paths: list[Path], categories: Iterable[str] | None = None) -> list[str]:
    rows = (row for path in paths for row in read_lines(path))
    return [row["turns"][0] for row in rows if categories is None or row["category"] in categories]


def edits() -> list[str]:
    """Each pastes a function of Python's standard library, from one module after another."""
    found = []
    for module in map(import_module, _MODULES):
        owners = [module, *(each for _, each in inspect.getmembers(module, inspect.isclass))]
        members = (each for owner in owners for each in vars(owner).values())
        functions = [
            each
            for each in dict.fromkeys(filter(inspect.isfunction, members))
            if each.__module__ == module.__name__ and _first_argument(each)
            if each.__code__.co_filename == module.__file__
            if len(inspect.getsource(each)) in _FUNCTION_CHARS
        ]
        found += list(enumerate(functions))
    asked = []
    for number, (_, function) in enumerate(sorted(found, key=lambda pair: pair[0])):
        edit = _EDITS[number % len(_EDITS)].format(argument=_first_argument(function))
        code = inspect.cleandoc("\n" + inspect.getsource(function))
        asked.append(f"```python\n{code}\n```\n\n{edit}. Reply with the whole function.")
    return asked


def _first_argument(function: Callable[..., object]) -> str | None:
    return next((name for name in inspect.signature(function).parameters if name != "self"), None)


def load_exact(options: argparse.Namespace) -> ChatModel:
    settings = ModelSettings(n_ctx=2048, n_threads=options.threads, exact=True)
    return ChatModel(open_model(options.model), settings)


def start_answer(
    model: ChatModel, question: str, number: int, max_tokens: int, **others: bool
) -> Sequence:
    """As `pykls chat` would. Even numbers are sampled, and odd ones greedy."""
    prompt = model.chat_prompt([{"role": "user", "content": question}]).tokens
    sampling = SamplingParams(0 if number % 2 else 0.6, seed=number)
    stop = model.template.stop
    return model.engine.add(
        model.request(prompt, sampling, max_tokens=max_tokens, stop=stop, **others)
    )
