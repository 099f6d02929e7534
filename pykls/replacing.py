"""Puts our `Llama` where other packages look for llama-cpp-python's."""

import llama_cpp

from pykls.llama import Llama


def install() -> None:
    """From here on, `llama_cpp.Llama` is `pykls.Llama`: for frameworks that build their own."""
    setattr(llama_cpp, "Llama", Llama)  # noqa: B010 (mypy forbids assigning to a class's name)
