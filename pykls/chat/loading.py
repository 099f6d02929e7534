"""Loads a model onto whatever the machine has."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from itertools import compress

from pykls.backend.devices import Gpu, devices_named, gpus
from pykls.backend.footprint import Footprint, measure
from pykls.backend.hparams import check_hparams
from pykls.backend.model import Placement
from pykls.backend.offload import Offload, expert_layers, fit, layer_count
from pykls.backend.rpc import add_server
from pykls.chat.model import ChatModel, ModelSettings
from pykls.exact.speed import is_quicker
from pykls.gguf.arithmetic import Arithmetic
from pykls.gguf.shards import ModelFile
from pykls.gguf.tables import read_tables
from pykls.sampling.filter_choice import choose_table

# llama.cpp may leave a larger tensor on disk and read only the rows it needs. Exact mode cannot.
_LAZY_BYTES = 4 * 2**30


def load(file: ModelFile, settings: ModelSettings, notify: Callable[[str], None]) -> ChatModel:
    if [*settings.devices] == ["none"]:
        settings = replace(settings, devices=(), n_gpu_layers=0)
    gpu_layers = settings.n_gpu_layers
    placing = {
        "--rpc": settings.rpc,
        "--device": settings.devices,
        "--tensor-split": settings.tensor_split,
        "--n-cpu-moe": settings.n_cpu_moe,
    }
    given = [flag for flag, value in placing.items() if value]
    if settings.exact:  # which has kernels of its own, and uses a GPU only if asked to
        if given:
            raise ValueError(
                "exact mode runs the whole model on this machine's CPU or first GPU; "
                f"leave out {given[0]} or --exact"
            )
        return ChatModel(file, settings)
    for address in settings.rpc:
        add_server(address)
    named = devices_named(settings.devices) if settings.devices else []
    found = (named or gpus()) if gpu_layers != 0 else []
    if not found:
        if gpu_layers or (given and gpu_layers is None):
            notify("[this build of llama-cpp-python finds no GPU, so the model runs on the CPU]")
        return _loaded(file, replace(settings, n_gpu_layers=0))

    total, offload = layer_count(file), _offload(file, settings, found)
    layers = offload.layers
    placement = replace(offload.placement, devices=tuple(gpu.address for gpu in named))
    while True:
        try:
            model = _loaded(file, replace(settings, n_gpu_layers=layers, placement=placement))
            break
        except ValueError:
            if gpu_layers is not None or layers == 0:
                raise
            layers //= 2  # another program may have taken memory, or our estimate was low
    names = ", ".join(map(str, compress(found, placement.split or found)))
    kept = sum(layer >= total - layers for layer in placement.cpu_experts)
    experts = f", with the experts of {kept} on the CPU" if kept else ""
    notify(f"[{layers} of {total} layers on {names}{experts}; -ngl changes that]")
    return model


def _offload(file: ModelFile, settings: ModelSettings, found: list[Gpu]) -> Offload:
    """As in llama.cpp, nothing is fitted once the user has placed any of it."""
    layers, split, total = settings.n_gpu_layers, settings.tensor_split, layer_count(file)
    if any(split[len(found) :]):
        names = ", ".join(gpu.id for gpu in found)
        raise ValueError(
            f"--tensor-split has {len(split)} shares, but the devices are only {names}"
        )
    on_cpu = tuple(at for at in expert_layers(file) if at < settings.n_cpu_moe)
    if layers is None and not split and not on_cpu:
        return fit(file, footprint_of(file, settings), found)
    layers = total if layers is None or layers < 0 else min(layers, total)
    return Offload(layers, Placement(split[: len(found)], on_cpu))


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
    contexts = [settings.chat_context(file, settings.context_for(file), slots + (slots > 1))]
    if pooled := settings.embedding_context(file):
        contexts.append(pooled)
    return measure(file.path, [each | {"flash_attn": settings.flash_attn} for each in contexts])
