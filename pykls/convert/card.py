"""What a model is called, and the licence that its card names."""

import warnings
from pathlib import Path

import gguf

from pykls._text import decode_text
from pykls.convert.checkpoint import MODEL_CARD

_KEYS = {
    "license": gguf.Keys.General.LICENSE,
    "license_name": gguf.Keys.General.LICENSE_NAME,
    "license_link": gguf.Keys.General.LICENSE_LINK,
}


def write_name_parts(writer: gguf.GGUFWriter, name: str, weights: int) -> None:
    """Those of which GGUF's conventional file names are made."""
    *_, base, finetune, version, size = gguf.Metadata.get_model_id_components(name, weights)
    # The writer leaves empty strings out.
    writer.add_string(gguf.Keys.General.BASENAME, base or "")
    writer.add_string(gguf.Keys.General.FINETUNE, finetune or "")
    writer.add_string(gguf.Keys.General.VERSION, version or "")
    writer.add_size_label(size or gguf.size_label(weights, weights, 0, 0))


def write_license(writer: gguf.GGUFWriter, folder: Path) -> None:
    """A bad card is no reason to refuse a model, so it gives only a warning."""
    path = folder / MODEL_CARD
    if not path.is_file():
        return
    # Importing the hub's client takes longer than opening a model that is here already.
    from huggingface_hub import RepoCard

    try:
        text = decode_text(path.read_bytes(), str(path))
        # YAML forbids tabs, but published cards have them.
        card = vars(RepoCard(text.expandtabs(2)).data) if text.lstrip()[:3] == "---" else {}
    except Exception as error:  # the YAML parser's own errors come through
        cause = " ".join(str(error).split())
        warnings.warn(f"the licence in {path} cannot be read: {cause:.200}", stacklevel=2)
        return
    for name, key in _KEYS.items():
        value = card.get(name) or []
        parts = value if isinstance(value, list) else [value]
        if not all(isinstance(part, str) for part in parts):
            warnings.warn(f"{path}: {name} must be text; ignoring it", stacklevel=2)
        elif parts:
            writer.add_string(key, ",".join(parts))
