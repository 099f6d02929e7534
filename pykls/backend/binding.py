"""The only module that touches private names of llama-cpp-python.

Importing it refuses a version whose structs or hooks we do not know.
"""

import ctypes
import os
import re
import sys
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import llama_cpp
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType
from llama_cpp.llama_grammar import LlamaGrammar

from pykls._native import abi, ffi, lib

SUPPORTED_VERSION = "0.3.38"

_FUNCTIONS = (
    "llama_cpp._lib",
    "_internals.LlamaModel.tokenize",
    "_logger.llama_log_callback",
    "llama_log_get",
    "llama_memory_seq_pos_min",
    "llama_model_n_swa",
    "llama_sampler_init",
    "llama_state_seq_get_data_ext",
)
_INSTANCE_ATTRIBUTES = ("_chat_handlers", "_logits_all", "_n_ctx", "_requires_eval", "_seed")
_PENALTIES_ARGUMENTS = 5
_CARD, _INTEGRATED = 1, 2  # of ggml_backend_dev_type


def _exists(dotted_name: str) -> bool:
    found: object = llama_cpp
    for name in dotted_name.split("."):
        found = getattr(found, name, None)
    return found is not None


def _unknown_hooks() -> list[str]:
    unknown = [name for name in _FUNCTIONS if not _exists(name)]
    penalties = getattr(llama_cpp, "llama_sampler_init_penalties", None)
    if len(getattr(penalties, "argtypes", ())) != _PENALTIES_ARGUMENTS:
        unknown.append("llama_sampler_init_penalties")
    return unknown


def _refuse(unknown: list[str]) -> None:
    if unknown:
        raise ImportError(
            f"pykls works with llama-cpp-python {SUPPORTED_VERSION}, but {llama_cpp.__version__} "
            f"is installed and differs in {', '.join(unknown)}; "
            f"run `pip install llama-cpp-python=={SUPPORTED_VERSION}`"
        )


_refuse(abi.unknown_layouts(llama_cpp) + _unknown_hooks())


def check_instance(llm: llama_cpp.Llama) -> None:
    _refuse([f"Llama.{name}" for name in _INSTANCE_ATTRIBUTES if not hasattr(llm, name)])


def _address(function: Any) -> int | None:
    return ctypes.cast(function, ctypes.c_void_p).value


def _host_functions() -> Any:
    host = ffi.new("pykls_host *")
    for name, field in ffi.typeof("pykls_host").fields:
        function = getattr(llama_cpp.llama_cpp._lib, f"llama_{name}")
        setattr(host, name, ffi.cast(field.type, _address(function)))
    return host


HOST = _host_functions()


def ggml_address(name: str) -> int:
    """Of a function in the ggml that llama.cpp runs on, or 0."""
    libraries = [llama_cpp.llama_cpp._lib]
    if sys.platform == "win32":  # where a library does not answer for those it depends on
        folder = Path(libraries[0]._name).parent
        libraries = [ctypes.CDLL(str(folder / f"{each}.dll")) for each in ("ggml-base", "ggml")]
    found = (getattr(library, f"ggml_{name}", None) for library in libraries)
    return next((_address(function) or 0 for function in found if function), 0)


def ggml(name: str, result: Any, *arguments: Any) -> Any:
    address = ggml_address(name)
    _refuse([] if address else [f"ggml_{name}"])
    return ctypes.CFUNCTYPE(result, *arguments)(address)


class Gpu(NamedTuple):
    name: str
    free_bytes: int


def gpus() -> list[Gpu]:
    """Those that llama.cpp would use: the cards, or else the integrated ones."""
    llama_cpp.llama_backend_init()
    pointer, size = ctypes.c_void_p, ctypes.c_size_t
    found: dict[int, list[Gpu]] = {_CARD: [], _INTEGRATED: []}
    for index in range(ggml("backend_dev_count", size)()):
        device = ggml("backend_dev_get", pointer, size)(index)
        if (kind := ggml("backend_dev_type", ctypes.c_int, pointer)(device)) in found:
            free, total = size(), size()
            memory = ggml("backend_dev_memory", None, pointer, pointer, pointer)
            memory(device, ctypes.byref(free), ctypes.byref(total))
            name = ggml("backend_dev_description", ctypes.c_char_p, pointer)(device)
            found[kind].append(Gpu(name.decode(errors="replace"), free.value))
    return found[_CARD] or found[_INTEGRATED]


class _TypeTraits(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("block_length", ctypes.c_int64),
        ("interleave", ctypes.c_int64),
        ("block_bytes", ctypes.c_size_t),
        ("is_quantized", ctypes.c_bool),
        ("to_float", ctypes.c_void_p),
    )


def row_decoder(ggml_type: int) -> int:
    """The address of ggml's function that turns a row of this type into floats; 0 for F32."""
    if ggml_type == GGMLQuantizationType.F32:
        return 0
    block = {int(kind): sizes for kind, sizes in GGML_QUANT_SIZES.items()}.get(ggml_type)
    if block and ggml_type < llama_cpp.GGML_TYPE_COUNT:
        traits = ggml("get_type_traits", ctypes.POINTER(_TypeTraits), ctypes.c_int)(ggml_type)[0]
        if (traits.block_length, traits.block_bytes) == block and traits.to_float:
            return int(traits.to_float)
    raise ValueError(f"this ggml cannot read an output matrix of type {ggml_type}")


class ConstructorHooks(llama_cpp.Llama):
    """Steps into the stock constructor, which has no hooks, as it sets three attributes."""

    _avoid_amx = False
    _device: Any = None  # exact mode's

    @property
    def model_params(self) -> llama_cpp.llama_model_params:
        return self._model_params

    @model_params.setter
    def model_params(self, params: llama_cpp.llama_model_params) -> None:
        if self._avoid_amx:
            params.use_extra_bufts = False
        if self._device:
            self._device.claim_model(params)
        self._model_params = params

    @property
    def context_params(self) -> llama_cpp.llama_context_params:
        return self._context_params

    @context_params.setter
    def context_params(self, params: llama_cpp.llama_context_params) -> None:
        if self._device:
            self._device.claim_context(params)
        self._context_params = params

    @property
    def _lora_adapter(self) -> Any:
        return self._adapter

    @_lora_adapter.setter
    def _lora_adapter(self, adapter: Any) -> None:
        # The stock check misses a null pointer, and goes on to use it.
        if adapter is not None and not adapter:
            raise ValueError(f"{self.lora_path} is not a LoRA adapter for this model")
        self._adapter = adapter


def is_exact(llm: llama_cpp.Llama) -> bool:
    return isinstance(llm, ConstructorHooks) and llm._device is not None


def seed(llm: llama_cpp.Llama) -> int:
    return llm._seed


def chat_handler(llm: llama_cpp.Llama) -> Any:
    """The one that `create_chat_completion` would call."""
    name: Any = llm.chat_format
    return (
        llm.chat_handler
        or llm._chat_handlers.get(name)
        or llama_cpp.llama_chat_format.get_chat_completion_handler(name)
    )


def keeps_all_logits(llm: llama_cpp.Llama) -> bool:
    return llm._logits_all


def has_live_logits(llm: llama_cpp.Llama) -> bool:
    """Whether the context's last logits belong to the last token of `llm.input_ids`."""
    return not llm._requires_eval


def forget_logits(llm: llama_cpp.Llama) -> None:
    llm._requires_eval = True


def context_limit(llm: llama_cpp.Llama) -> int:
    return llm._n_ctx


def lower_context_limit(llm: llama_cpp.Llama, tokens: int) -> None:
    llm._n_ctx = min(llm._n_ctx, tokens)


def grammar_source(grammar: LlamaGrammar) -> tuple[bytes, bytes]:
    """The grammar's text and the name of its root rule."""
    return grammar._grammar.encode(), grammar._root.encode()


_log_lock = threading.Lock()
_log_users = 0


def _swap_log_callback(expected: Any, replacement: Any) -> None:
    """A callback that the application set is left alone."""
    current, user_data = llama_cpp.llama_log_callback(), ctypes.c_void_p()
    llama_cpp.llama_log_get(ctypes.pointer(current), ctypes.pointer(user_data))
    if _address(current) == _address(expected):
        llama_cpp.llama_log_set(replacement, ctypes.c_void_p())


@contextmanager
def quiet_log() -> Iterator[None]:
    """Keep llama.cpp quiet, and its first error for `logged_cause`."""
    global _log_users
    stock = llama_cpp._logger.llama_log_callback
    ours = llama_cpp.llama_log_callback(
        int(ffi.cast("uintptr_t", ffi.addressof(lib, "pykls_log_record")))
    )
    lib.pykls_log_clear()
    with _log_lock:
        _log_users += 1
        _swap_log_callback(stock, ours)
    try:
        yield
    finally:
        with _log_lock:
            _log_users -= 1
            if not _log_users:
                _swap_log_callback(ours, stock)


def logged_cause() -> str:
    """To follow an error message: a colon and what llama.cpp said, if it said anything."""
    text = " ".join(ffi.string(lib.pykls_log_first_error()).decode(errors="replace").split())
    return ": " + re.sub(r"^\w+: ", "", text) if text else ""  # less the C function's name


def _load(path: Path, vocab_only: bool) -> Any:
    settings = llama_cpp.llama_model_default_params()
    settings.vocab_only = vocab_only
    settings.n_gpu_layers = 0
    settings.use_extra_bufts = False
    with quiet_log():
        llama_cpp.llama_backend_init()
        try:
            return llama_cpp._internals.LlamaModel(path_model=os.fspath(path), params=settings)
        except ValueError:
            raise ValueError(f"llama.cpp cannot load the converted model{logged_cause()}") from None


def check_loads(path: Path) -> None:
    _load(path, vocab_only=False).close()


def tokenize_with_file(path: Path, text: str) -> list[int]:
    with closing(_load(path, vocab_only=True)) as model:
        return list(model.tokenize(text.encode(), add_bos=False, special=False))
