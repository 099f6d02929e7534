"""What is served, as each API describes it."""

from datetime import datetime, timezone
from hashlib import sha256

from gguf import LlamaFileType

from pykls.server.dialects.framing import Json
from pykls.server.local.served import Served

VERSION = {"version": "0.24.0"}  # of ollama's API, by which its clients choose their features

_STARTED = datetime.now(timezone.utc).isoformat()
_FILE_TYPES: dict[object, str] = {each.value: each.name.partition("_")[2] for each in LlamaFileType}


def front_page(served: Served, host: str, routes: list[str]) -> str:
    lines = [f"pykls serves {served.name}, with a context of {served.llm.n_ctx} tokens.", ""]
    lines += [f"OpenAI's clients: http://{host}/v1", f"Anthropic's and ollama's: http://{host}"]
    return "\n".join([*lines, "", *routes, ""])


def models(served: Served) -> Json:
    """With the fields of both OpenAI and Anthropic."""
    model = {"id": served.name, "object": "model", "created": 0, "owned_by": "me"}
    model |= {"type": "model", "display_name": served.name, "created_at": _STARTED}
    return {"object": "list", "data": [model], "has_more": False}


def _details(served: Served) -> Json:
    file = served.llm.file
    family, kind = file.metadata["general.architecture"], file.metadata.get("general.file_type")
    size = sum(each.tensor.elements for each in file.tensors.values())
    return {"format": "gguf", "family": family, "families": [family]} | {
        "parameter_size": f"{size / 1e9:.1f}B" if size >= 1e9 else f"{size / 1e6:.0f}M",
        "quantization_level": _FILE_TYPES.get(kind, "unknown"),
    }


def tags(served: Served) -> Json:
    name, llm = served.name, served.llm
    model = {"name": name, "model": name, "modified_at": _STARTED, "size": llm.file.size_bytes}
    # Clients use it as an id. The file's own would take a pass over all of it.
    model["digest"] = sha256(name.encode(errors="replace")).hexdigest()
    model["expires_at"] = "2999-01-01T00:00:00Z"  # as ollama says "never"
    return {"models": [model | {"details": _details(served), "context_length": llm.n_ctx}]}


def shown(served: Served) -> Json:
    llm = served.llm
    plain = {k: v for k, v in llm.file.metadata.items() if isinstance(v, str | int | float)}
    able: Json = {"completion": True, "tools": True, "thinking": llm.template.reasoning}
    able["embedding"] = llm.embedder and not llm.template.source  # or `ollama run` would not chat
    return {
        "template": plain.pop("tokenizer.chat_template", ""),
        "details": _details(served),
        "model_info": plain | {llm.file.setting_key("context_length"): llm.n_ctx},
        "capabilities": [name for name, has in able.items() if has],
        "modified_at": _STARTED,
    }
