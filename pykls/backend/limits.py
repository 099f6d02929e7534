"""Checks before llama.cpp loads a model, since it answers some bad settings by aborting."""

import threading
from collections.abc import Mapping
from typing import Any

import llama_cpp
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

from pykls._checks import check_integer
from pykls._native.cpu import check_build
from pykls.backend.hparams import check_hparams, check_tokens_differ, head_sizes
from pykls.gguf.header import is_quantized
from pykls.gguf.shards import ModelFile

MAX_CONTEXT = 2**24
MAX_THREADS = 512  # ggml's own limit

# llama.cpp rebuilds its system info in one static string. The stock constructor reads that too,
# and it redirects stdout and stderr, restoring whatever it found there.
loading_lock = threading.RLock()

CACHE_TYPES = {
    name.lower(): GGMLQuantizationType[name]
    for name in ("F32", "F16", "BF16", "Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "IQ4_NL")
}
_WHOLE_TEXT_POOLING = (
    llama_cpp.LLAMA_POOLING_TYPE_MEAN,
    llama_cpp.LLAMA_POOLING_TYPE_CLS,
    llama_cpp.LLAMA_POOLING_TYPE_RANK,
)


def check_settings(arguments: Mapping[str, Any], model: ModelFile) -> None:
    """`arguments` are those of `llama_cpp.Llama`."""
    check_integer("n_ctx", arguments["n_ctx"], 0, MAX_CONTEXT)
    for name in ("n_batch", "n_ubatch"):
        check_integer(name, arguments[name], 1)
    for name in ("n_threads", "n_threads_batch"):
        check_integer(name, arguments[name] or 0, -1, MAX_THREADS)
    check_integer("pooling_type", arguments["pooling_type"], -1, llama_cpp.LLAMA_POOLING_TYPE_RANK)
    if arguments["vocab_only"]:
        check_tokens_differ(model)
    else:
        check_hparams(model, arguments["kv_overrides"])
    check_cache_types(arguments, model)


def check_cache_types(arguments: Mapping[str, Any], model: ModelFile) -> None:
    """llama.cpp checks that blocks fill a head, but only under flash attention."""
    known = {int(kind): kind.name for kind in CACHE_TYPES.values()}
    for name, part in (("type_k", "key"), ("type_v", "value")):
        if (kind := arguments[name]) is None:
            continue
        if kind not in known:
            choices = ", ".join(f"{number} ({label})" for number, label in known.items())
            raise ValueError(f"{name} must be one of {choices}, got {kind!r}")
        if is_quantized(kind):
            block = GGML_QUANT_SIZES[kind][0]
            for size in head_sizes(model, part, arguments.get("kv_overrides")):
                if size % block:
                    raise ValueError(
                        f"the cache cannot hold this model's {part}s in {known[kind]}, whose "
                        f"blocks of {block} do not divide a head of {size}; take F16"
                    )


def pools_whole_texts(arguments: Mapping[str, Any], model: ModelFile) -> bool:
    """Whether an embedding needs more than the last token's state."""
    kind = arguments["pooling_type"]
    return (model.setting("pooling_type") if kind < 0 else kind) in _WHOLE_TEXT_POOLING


def reads_both_ways(arguments: Mapping[str, Any], model: ModelFile) -> bool:
    """Whether attention is not causal, as in most embedding models."""
    kind = arguments.get("attention_type", llama_cpp.LLAMA_ATTENTION_TYPE_UNSPECIFIED)
    if kind == llama_cpp.LLAMA_ATTENTION_TYPE_UNSPECIFIED:
        metadata = model.metadata | (arguments.get("kv_overrides") or {})
        return not metadata.get(model.setting_key("attention.causal"), True)
    return bool(kind != llama_cpp.LLAMA_ATTENTION_TYPE_CAUSAL)


def must_avoid_amx() -> bool:
    """Also raises if this CPU cannot run the installed build at all."""
    with loading_lock:
        system_info = llama_cpp.llama_print_system_info().decode()
    return check_build(system_info, llama_cpp.__version__)


def position_limit(model: ModelFile) -> int:
    """A model that learned a table of positions, as GPT-2 did, has none past its end."""
    table = model.tensors.get("position_embd.weight")
    return table.tensor.shape[-1] if table and table.tensor.shape else MAX_CONTEXT


def trained_context(model: ModelFile) -> int:
    length = model.setting("context_length")
    return length if isinstance(length, int) and length > 0 else MAX_CONTEXT
