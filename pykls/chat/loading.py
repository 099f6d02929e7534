"""Loads a model onto whatever the machine has."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any

from pykls.backend.binding import gpus
from pykls.backend.footprint import Footprint, measure
from pykls.backend.hparams import check_hparams
from pykls.backend.offload import Offload, fit, layer_count
from pykls.chat.model import BATCH, ChatModel, ModelSettings
from pykls.exact.speed import is_quicker
from pykls.gguf.arithmetic import Arithmetic
from pykls.gguf.shards import ModelFile
from pykls.gguf.tables import read_tables
from pykls.sampling.filter_choice import choose_table

# llama.cpp may leave a larger tensor on disk and read only the rows it needs. Exact mode cannot.
_LAZY_BYTES = 4 * 2**30


def load(file: ModelFile, settings: ModelSettings, notify: Callable[[str], None]) -> ChatModel:
    gpu_layers = settings.n_gpu_layers
    if settings.exact:  # which has kernels of its own, and uses a GPU only if asked to
        return ChatModel(file, settings)
    found = gpus() if gpu_layers != 0 else []
    if not found:
        if gpu_layers:
            notify("[this build of llama-cpp-python finds no GPU, so the model runs on the CPU]")
        return _loaded(file, replace(settings, n_gpu_layers=0))

    total = layer_count(file)
    if gpu_layers is None:
        offload = fit(file, footprint_of(file, settings), found)
    else:
        offload = Offload(total if gpu_layers < 0 else min(gpu_layers, total))
    layers, placement = offload.layers, offload.placement
    while True:
        try:
            model = _loaded(file, replace(settings, n_gpu_layers=layers, placement=placement))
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


def _loaded(file: ModelFile, settings: ModelSettings) -> ChatModel:
    if settings.exact is None and not settings.n_gpu_layers and _gains_by_exact(file, settings):
        # Nobody asked for exact mode, so nobody hears its refusal. Any other error comes again.
        with suppress(ValueError, RuntimeError), ExitStack() as on_failure:
            model = ChatModel(file, replace(settings, exact=True))
            on_failure.callback(model.close)
            model.try_out()
            on_failure.pop_all()
            return model
    return ChatModel(file, replace(settings, exact=False))


def _gains_by_exact(file: ModelFile, settings: ModelSettings) -> bool:
    """Speed, and at no cost."""
    return (
        is_quicker(file)
        and settings.flash_attn != "off"  # our attention is always fused
        and all(ref.tensor.known_bytes <= _LAZY_BYTES for ref in file.tensors.values())
        and not (settings.kls and _loses_filter(file))
    )


def _loses_filter(file: ModelFile) -> bool:
    try:
        tables = read_tables(file)
    except ValueError:
        return False  # it is off either way
    return any(each.helped for each in tables) and not choose_table(tables, Arithmetic.FLOAT)


def footprint_of(file: ModelFile, settings: ModelSettings) -> Footprint:
    """Of the contexts that `ChatModel` makes on a GPU."""
    check_hparams(file)
    slots = settings.n_parallel
    chat = {"n_ctx": settings.context_for(file), "n_batch": BATCH, "n_seq_max": slots + (slots > 1)}
    contexts: list[dict[str, Any]] = [chat | {"kv_unified": True, "swa_full": False}]
    if pooled := settings.embedding_context(file):
        contexts.append(pooled)
    return measure(file.path, [each | {"flash_attn": settings.flash_attn} for each in contexts])
