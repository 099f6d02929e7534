"""A sidecar for llama.cpp that makes small quantized models finish their answers.

The names in `__all__` are public. All else may change.
"""

import sys
from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pykls.compat.install import install
    from pykls.compat.llama import Llama
    from pykls.convert.resolve import resolve
    from pykls.engine.events import Alarm, Done, Report, Retract, Text
    from pykls.guard.settings import Guard
    from pykls.quantize.job import quantize_model
    from pykls.sampling.filter import Filter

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
    "quantize_model",
    "resolve",
]

_HOMES = {
    **dict.fromkeys(("Alarm", "Done", "Report", "Retract", "Text"), "engine.events"),
    "Filter": "sampling.filter",
    "Guard": "guard.settings",
    "Llama": "compat.llama",
    "install": "compat.install",
    "quantize_model": "quantize.job",
    "resolve": "convert.resolve",
}


if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'pykls' has no attribute {name!r}")
        return getattr(import_module(f"pykls.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})

    # A program that has loaded llama-cpp-python learns at once if it is unfit. Otherwise each name
    # is loaded when it is asked for, since the guard and the command's help need none of it.
    if sys.modules.get("llama_cpp"):
        globals().update({name: __getattr__(name) for name in __all__ if name != "quantize_model"})
