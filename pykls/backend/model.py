"""A llama.cpp model."""

import ctypes
import os
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import llama_cpp

from pykls._native.cpu import physical_cores, prompt_cores
from pykls.backend.adapters import Adapter
from pykls.backend.binding import ggml
from pykls.backend.context import Context, Device, is_recurrent
from pykls.backend.hparams import check_hparams
from pykls.backend.limits import must_avoid_amx
from pykls.backend.log import logged_cause, quiet_log
from pykls.backend.vocab import Vocab
from pykls.gguf.shards import open_model

FLASH_ATTN = {
    "on": llama_cpp.LLAMA_FLASH_ATTN_TYPE_ENABLED,
    "off": llama_cpp.LLAMA_FLASH_ATTN_TYPE_DISABLED,
    "auto": llama_cpp.LLAMA_FLASH_ATTN_TYPE_AUTO,
}
MEAN_POOLING = llama_cpp.LLAMA_POOLING_TYPE_MEAN
EXPERTS = r"ffn_(up|down|gate|gate_up)_(ch)?exps"  # their tensors' names, after the block's
_CELL_PADDING = 256
_NO_DEVICES = (ctypes.c_void_p * 1)()


@dataclass(frozen=True)
class Placement:
    """Of the layers that go to GPUs."""

    split: tuple[float, ...] = ()  # each GPU's share; by default, that of its free memory
    cpu_experts: tuple[int, ...] = ()  # layers whose experts stay on the CPU
    devices: tuple[int, ...] = ()  # their addresses; by default, llama.cpp chooses

    def apply(self, params: Any) -> list[Any]:
        """Returns what `params` now points to, which must outlive the model."""
        held: list[Any] = []
        if self.devices:
            held.append((ctypes.c_void_p * (len(self.devices) + 1))(*self.devices))
            params.devices = ctypes.addressof(held[-1])
        if self.split:
            params.tensor_split = (ctypes.c_float * llama_cpp.llama_max_devices())(*self.split)
        if self.cpu_experts:
            layers = "|".join(map(str, self.cpu_experts))
            pattern = ctypes.create_string_buffer(rf"^blk\.({layers})\.{EXPERTS}".encode())
            on_cpu = ggml("backend_cpu_buffer_type", ctypes.c_void_p)()
            overrides = (ctypes.c_void_p * 4)(ctypes.addressof(pattern), on_cpu)
            params.tensor_buft_overrides = ctypes.addressof(overrides)
            held += [pattern, overrides]
        return [params, *held]


class Model:
    """Closing it closes its contexts. Under `quiet_log`, a failure names llama.cpp's cause."""

    def __init__(
        self,
        path: Path,
        n_gpu_layers: int = 0,
        device: Device | None = None,
        placement: Placement | None = None,
        **others: Any,
    ) -> None:
        """A `device` takes the whole model. `others` are fields of llama_model_params."""
        llama_cpp.llama_backend_init()
        params = llama_cpp.llama_model_default_params()
        params.n_gpu_layers = -1 if device else n_gpu_layers
        params.use_extra_bufts = others.pop("use_extra_bufts", True) and not must_avoid_amx()
        for name, value in others.items():
            setattr(params, name, value)
        if device:
            device.claim_model(params)
        elif n_gpu_layers == 0:
            # A GPU that llama.cpp knows of gets large batches, even if it holds no layer.
            params.devices = ctypes.addressof(_NO_DEVICES)
        elif placement:
            self._placed = placement.apply(params)
        self._is_cpu_only = not device and n_gpu_layers == 0
        self._pointer: Any = llama_cpp.llama_model_load_from_file(os.fsencode(path), params)
        if not self._pointer:
            if device:
                device.raise_any_refusal()
            raise ValueError(f"llama.cpp cannot load {path}{logged_cause()}")
        self._device = device
        self._adapters: list[tuple[Any, float]] = []
        self._stack = ExitStack()
        self._stack.callback(llama_cpp.llama_model_free, self._pointer)
        self.vocab = Vocab(self._pointer, path)
        self._stack.callback(self.vocab.grammars.close)
        self.is_recurrent = is_recurrent(self._pointer)
        self.n_ctx_train: int = llama_cpp.llama_model_n_ctx_train(self._pointer)

    def add_adapter(self, adapter: Adapter) -> None:
        """For the contexts that are made later. llama.cpp frees it with the model."""
        pointer = llama_cpp.llama_adapter_lora_init(self._pointer, os.fsencode(adapter.path))
        if not pointer:
            raise ValueError(f"llama.cpp cannot load the adapter {adapter.path}{logged_cause()}")
        self._adapters.append((pointer, adapter.scale))

    def new_context(
        self,
        n_ctx: int,
        n_batch: int,
        n_threads: int | None = None,
        flash_attn: str = "off",
        **others: Any,
    ) -> Context:
        """`others` are fields of llama_context_params."""
        params = llama_cpp.llama_context_default_params()
        params.n_ctx = n_ctx + -n_ctx % _CELL_PADDING
        params.n_batch = params.n_ubatch = n_batch
        params.n_threads = n_threads or physical_cores()
        params.n_threads_batch = n_threads or prompt_cores()
        # Fused attention shows a device the mask, and so which cells count.
        params.flash_attn_type = FLASH_ATTN["on" if self._device else flash_attn]
        params.op_offload = not self._is_cpu_only
        if self._device:
            self._device.claim_context(params)
        for name, value in others.items():
            setattr(params, name, value)
        pointer = llama_cpp.llama_init_from_model(self._pointer, params)
        context = Context(pointer, params, self.vocab, self._device) if pointer else None
        if context:
            self._stack.callback(context.close)
        if self._device:
            self._device.raise_any_refusal()
        if context is None:
            raise ValueError(f"llama.cpp cannot make a context of {n_ctx:,} tokens{logged_cause()}")
        if count := len(self._adapters):
            pointers, scales = zip(*self._adapters, strict=True)
            adapters = (type(pointers[0]) * count)(*pointers)
            llama_cpp.llama_set_adapters_lora(
                context.pointer, adapters, count, (ctypes.c_float * count)(*scales)
            )
        return context

    def close(self) -> None:
        self._stack.close()


def trial_load(path: Path, vocab_only: bool = False) -> Model:
    """Of a file that we have just converted."""
    check_hparams(open_model(path))
    with quiet_log():
        try:
            return Model(path, vocab_only=vocab_only, use_extra_bufts=False)
        except ValueError:
            raise ValueError(f"llama.cpp cannot load the converted model{logged_cause()}") from None
