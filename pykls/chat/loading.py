"""Loads a model onto whatever the machine has."""

from collections.abc import Callable
from typing import Any

from pykls.backend.binding import gpus
from pykls.backend.limits import trained_context
from pykls.backend.offload import fitting_layers
from pykls.chat.defaults import CONTEXT, loading_defaults
from pykls.chat.model import ChatModel
from pykls.gguf.shards import ModelFile


def load(
    file: ModelFile,
    context: int | None,
    gpu_layers: int | None,
    notify: Callable[[str], None],
    **arguments: Any,
) -> ChatModel:
    """None leaves the choice to us. The other arguments are those of `Llama`."""
    context = min(CONTEXT, trained_context(file)) if context is None else context
    # Checkpoints stand in for the full cache of a sliding window.
    arguments = loading_defaults(file) | {"n_ctx": context, "swa_full": False} | arguments
    if arguments.get("exact"):  # which has kernels of its own, and uses a GPU only if asked to
        return ChatModel(file, n_gpu_layers=gpu_layers or 0, **arguments)
    found = gpus() if gpu_layers != 0 else []
    if not found:
        if gpu_layers:
            notify("[this build of llama-cpp-python finds no GPU, so the model runs on the CPU]")
        return ChatModel(file, n_gpu_layers=0, **arguments)

    fit = fitting_layers(file, context or trained_context(file), found)
    layers = fit.layers if gpu_layers is None else gpu_layers
    layers = fit.of if layers < 0 else min(layers, fit.of)
    while True:
        try:
            model = ChatModel(file, n_gpu_layers=layers, **arguments)
            break
        except ValueError:
            if gpu_layers is not None or layers == 0:
                raise
            layers //= 2  # another program may have taken memory, or our estimate was low
    names = ", ".join(f"{gpu.name} ({gpu.free_bytes / 2**30:.1f} GiB free)" for gpu in found)
    notify(f"[{layers} of {fit.of} layers on {names}; -ngl changes that]")
    return model
