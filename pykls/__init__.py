"""A sidecar for llama.cpp that makes small quantized models finish their answers.

The names in `__all__` are public. All else may change.
"""

import os.path
import sys
from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pykls.decoding.events import Alarm, Done, Report, Retract, Text
    from pykls.decoding.filter import Filter
    from pykls.decoding.guard import Guard
    from pykls.files.resolve import resolve
    from pykls.llama import Llama
    from pykls.replacing import install

__all__ = [
    "Alarm",
    "Done",
    "Filter",
    "Guard",
    "Llama",
    "Report",
    "Retract",
    "Text",
    "install",
    "resolve",
]

_HOMES = {
    **dict.fromkeys(("Alarm", "Done", "Report", "Retract", "Text"), "decoding.events"),
    "Filter": "decoding.filter",
    "Guard": "decoding.guard",
    "Llama": "llama",
    "install": "replacing",
    "resolve": "files.resolve",
}


def _is_the_command() -> bool:
    program = os.path.basename(sys.argv[0]) if sys.argv else ""  # noqa: PTH119 (quicker to import)
    return program in ("pykls", "pykls.exe") or (program == "-m" and "pykls" in sys.orig_argv)


if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'pykls' has no attribute {name!r}")
        return getattr(import_module(f"pykls.{_HOMES[name]}"), name)

    # A program learns at import that its llama-cpp-python is unfit. The command loads only what
    # it needs, so that its help is instant.
    if not _is_the_command():
        globals().update({name: __getattr__(name) for name in __all__})
