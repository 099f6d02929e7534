"""Loads a model onto whatever the machine has."""

from collections.abc import Callable
from dataclasses import replace

from pykls.backend.binding import gpus
from pykls.backend.limits import trained_context
from pykls.backend.offload import fitting_layers
from pykls.chat.model import ChatModel, ModelSettings
from pykls.gguf.shards import ModelFile


def load(file: ModelFile, settings: ModelSettings, notify: Callable[[str], None]) -> ChatModel:
    gpu_layers = settings.n_gpu_layers
    if settings.exact:  # which has kernels of its own, and uses a GPU only if asked to
        return ChatModel(file, settings)
    found = gpus() if gpu_layers != 0 else []
    if not found:
        if gpu_layers:
            notify("[this build of llama-cpp-python finds no GPU, so the model runs on the CPU]")
        return ChatModel(file, replace(settings, n_gpu_layers=0))

    fit = fitting_layers(file, settings.context_for(file) or trained_context(file), found)
    layers = fit.layers if gpu_layers is None else gpu_layers
    layers = fit.of if layers < 0 else min(layers, fit.of)
    while True:
        try:
            model = ChatModel(file, replace(settings, n_gpu_layers=layers))
            break
        except ValueError:
            if gpu_layers is not None or layers == 0:
                raise
            layers //= 2  # another program may have taken memory, or our estimate was low
    names = ", ".join(f"{gpu.name} ({gpu.free_bytes / 2**30:.1f} GiB free)" for gpu in found)
    notify(f"[{layers} of {fit.of} layers on {names}; -ngl changes that]")
    return model
