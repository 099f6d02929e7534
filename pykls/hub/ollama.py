"""Reads ollama's store, where a model is a manifest of layers and one layer is a GGUF."""

import json
import re
import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pykls.gguf.header import Value
from pykls.gguf.shards import ModelFile
from pykls.hub.cache import UNREADABLE, chosen_folder, entries_in, home_folder, read_json

SERVICE_FOLDER = Path("/usr/share/ollama/.ollama/models")  # of the Linux installer's service

_OWN_HOST = re.compile(r"^(https://)?(registry\.ollama\.ai/|ollama\.com/)?(library/)?")
_TEMPLATE_KEY = "tokenizer.chat_template"
# ollama's parameters, and their keys under general.sampling.
_SAMPLING = {
    "temperature": "temp",
    "repeat_penalty": "penalty_repeat",
    "repeat_last_n": "penalty_last_n",
    **{name: name for name in ("top_k", "top_p", "min_p")},
}
# We cannot run Go's templates, but the common formats are known by the token that opens a turn.
# For each: what follows the role, what ends the turn, and the name of the assistant's role.
_FORMATS = {
    "<|im_start|>": ("\n", "<|im_end|>\n", "assistant"),
    "<|start_header_id|>": ("<|end_header_id|>\n\n", "<|eot_id|>", "assistant"),
    "<start_of_turn>": ("\n", "<end_of_turn>\n", "model"),
}


@dataclass(frozen=True)
class _LayeredFile(ModelFile):
    """Reads as if the GGUF held what the other layers say."""

    title: str
    layered_metadata: dict[str, Value]

    @property
    def name(self) -> str:
        return self.title

    @property
    def metadata(self) -> dict[str, Value]:
        return self.layered_metadata


def folders() -> list[Path]:
    chosen = chosen_folder("OLLAMA_MODELS")
    return [chosen] if chosen else [home_folder() / ".ollama/models", SERVICE_FOLDER]


def split_name(name: str) -> tuple[str, str | None]:
    """The model as `ollama list` spells it, and its tag."""
    short = _OWN_HOST.sub("", name)
    model, colon, tag = short.rpartition(":")
    return (model, tag) if colon and "/" not in tag else (short, None)


def models_in(root: Path) -> Iterator[tuple[str, str, dict[str, Path]]]:
    """The name, tag and layers of each model that has a GGUF, as a cloud model has not."""
    for manifests in (root / "manifests-v2", root / "manifests"):
        for entry in entries_in(manifests, "*/*/*/*"):
            with suppress(*UNREADABLE):
                layers = _layers(root, read_json(manifests / entry))
                if "model" in layers:
                    model, _, tag = entry.rpartition("/")
                    yield _OWN_HOST.sub("", model), tag, layers


def _layers(root: Path, manifest: Any) -> dict[str, Path]:
    def blob(entry: Any) -> Path:
        return root / "blobs" / Path(entry["digest"].replace(":", "-")).name

    # A list has a manifest for each of ollama's runners, and not all of them were pulled.
    listed = sorted(manifest.get("manifests", ()), key=lambda e: e.get("runner") != "llamacpp")
    pulled = [blob(each) for each in listed if each.get("format") == "gguf" and blob(each).exists()]
    layers = (read_json(pulled[0]) if pulled else manifest)["layers"]
    return {each["mediaType"].rpartition(".")[2]: blob(each) for each in reversed(layers)}


def with_layers(file: ModelFile, name: str, layers: dict[str, Path]) -> ModelFile:
    """With the sampling, system prompt and chat format that the Modelfile gave it."""

    def warn(problem: str) -> None:
        warnings.warn(f"{name} {problem}", stacklevel=2)

    try:
        given = read_json(layers["params"]) if "params" in layers else {}
        sampling = {
            f"general.sampling.{_SAMPLING[k]}": v for k, v in given.items() if k in _SAMPLING
        }
        system, go_template = (
            layers[kind].read_text(encoding="utf-8") if kind in layers else ""
            for kind in ("system", "template")
        )
    except UNREADABLE as error:
        raise ValueError(f"{name} is damaged in ollama's store: {error}") from None

    template = str(file.metadata.get(_TEMPLATE_KEY) or _as_jinja(go_template))
    if not template and go_template.strip() not in ("", "{{ .Prompt }}"):
        warn(
            "has its chat template only in Go's syntax; give a Jinja one with --chat-template-file"
        )
    if system and "system" in template and "System role not supported" not in template:
        template = _with_default_system(template, system)
    elif system:
        warn("has a system prompt that its chat template cannot take; give it with --system")
    if "adapter" in layers:
        warn(f"has an adapter, which is applied only with --lora {layers['adapter']}")
    if (
        "v.blk.0.attn_q.weight" in file.tensors
        or file.metadata.get("general.architecture") == "gptoss"
    ):
        warn(
            "was packed for ollama's own engine; if llama.cpp refuses it, take a GGUF from the hub"
        )
    added = sampling | ({_TEMPLATE_KEY: template} if template else {})
    return _LayeredFile(file.shards, name, file.metadata | added)


def _as_jinja(go_template: str) -> str:
    for opening, (middle, closing, assistant) in _FORMATS.items():
        if opening in go_template and closing.strip() in go_template:
            roles = {"assistant": assistant, "system": "user" if assistant == "model" else "system"}
            start, middle, end, roles_text = map(json.dumps, (opening, middle, closing, roles))
            return (
                f"{{% set roles = {roles_text} %}}{{% for m in messages %}}"
                f"{{{{ {start} ~ roles.get(m.role, m.role) ~ {middle} ~ m.content ~ {end} }}}}"
                "{% endfor %}{% if add_generation_prompt %}"
                f"{{{{ {start} ~ roles.assistant ~ {middle} }}}}{{% endif %}}"
            )
    return ""


def _with_default_system(template: str, system: str) -> str:
    """As in ollama, a conversation's own system message replaces it."""
    message = json.dumps({"role": "system", "content": system}, ensure_ascii=False)
    return (
        "{% if not messages or messages[0].role != 'system' %}"
        f"{{% set messages = [{message}] + messages %}}{{% endif %}}{template}"
    )
