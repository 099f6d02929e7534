"""Puts our `Llama` where other packages look for llama-cpp-python's."""

import copyreg
import sys
import warnings
from collections.abc import Iterator
from pathlib import PurePath
from types import ModuleType
from typing import Any

import llama_cpp

from pykls.compat.llama import Llama

_Stock = llama_cpp.llama.Llama

# Only these are changed: elsewhere, a reference to the stock class may have been kept on purpose.
_REBOUND_PACKAGES = ("llama_cpp", "llama_index")
_INSTALL_FOLDERS = {"site-packages", "dist-packages"}


def install() -> None:
    """From here on, `llama_cpp.Llama` is `pykls.Llama`: for frameworks that build their own.

    It also reaches LlamaIndex if that was imported first. Other modules that have already imported
    the stock class keep it, and a warning names them. Calling it again does no harm.
    """
    # Pickle finds a class by its name, and the stock one's is about to mean ours.
    copyreg.pickle(_Stock, _reduce_stock)
    bypassing = set()
    for module, namespace, name in _stock_references():
        package = module.partition(".")[0]
        if package in _REBOUND_PACKAGES:
            namespace[name] = Llama
        # In the program's own code, another name shows that the stock class is meant.
        elif package != "pykls" and (name == "Llama" or _is_installed(namespace)):
            bypassing.add(module)
    if bypassing:
        warnings.warn(
            f"the stock Llama, which has no guard, stays in {', '.join(sorted(bypassing))}; "
            "call pykls.install() before it is imported there",
            stacklevel=2,
        )


def _stock_references() -> Iterator[tuple[str, dict[str, Any], str]]:
    """Each global that is the stock class: its module's name, that namespace, and its own name."""
    for module_name, module in sys.modules.copy().items():
        # Neither isinstance nor vars, which would make a lazy module load.
        if issubclass(type(module), ModuleType):
            namespace = object.__getattribute__(module, "__dict__")
            for name, value in namespace.copy().items():
                if value is _Stock:
                    yield module_name, namespace, name


def _is_installed(namespace: dict[str, Any]) -> bool:
    return not _INSTALL_FOLDERS.isdisjoint(PurePath(namespace.get("__file__") or "").parts)


def _reduce_stock(llm: llama_cpp.Llama) -> tuple[Any, ...]:
    return _blank_stock, (), _Stock.__getstate__(llm)


def _blank_stock() -> llama_cpp.Llama:
    return _Stock.__new__(_Stock)
