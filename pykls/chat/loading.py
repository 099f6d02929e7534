"""Loads a model onto whatever the machine has."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from pykls.backend.binding import gpus
from pykls.backend.footprint import Footprint, measure
from pykls.backend.hparams import check_hparams
from pykls.backend.limits import position_limit, trained_context
from pykls.backend.model import MEAN_POOLING
from pykls.backend.offload import Offload, fit, layer_count
from pykls.chat.defaults import CONTEXT
from pykls.chat.model import BATCH, ChatModel, ModelSettings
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

    total = layer_count(file)
    if gpu_layers is None:
        offload = fit(file, footprint_of(file, settings), found)
    else:
        offload = Offload(total if gpu_layers < 0 else min(gpu_layers, total))
    layers, placement = offload.layers, offload.placement
    while True:
        try:
            model = ChatModel(file, replace(settings, n_gpu_layers=layers, placement=placement))
            break
        except ValueError:
            if gpu_layers is not None or layers == 0:
                raise
            layers //= 2  # another program may have taken memory, or our estimate was low
    names = ", ".join(f"{gpu.name} ({gpu.free_bytes / 2**30:.1f} GiB free)" for gpu in found)
    kept = sum(layer >= total - layers for layer in placement.cpu_experts)
    experts = f", with the experts of {kept} on the CPU" if kept else ""
    notify(f"[{layers} of {total} layers on {names}{experts}; -ngl changes that]")
    return model


def footprint_of(file: ModelFile, settings: ModelSettings) -> Footprint:
    """Of the contexts that `ChatModel` makes on a GPU."""
    check_hparams(file)
    slots = settings.n_parallel
    chat = {"n_ctx": settings.context_for(file), "n_batch": BATCH, "n_seq_max": slots + (slots > 1)}
    contexts: list[dict[str, Any]] = [chat | {"kv_unified": True, "swa_full": False}]
    if settings.embeddings:
        batch = min(settings.n_ctx or CONTEXT, trained_context(file), position_limit(file))
        pooling = {"pooling_type": file.setting("pooling_type") or MEAN_POOLING}
        contexts.append({"n_ctx": batch, "n_batch": batch, "embeddings": True} | pooling)
    return measure(file.path, [each | {"flash_attn": settings.flash_attn} for each in contexts])
