"""Reads a repository's name, and picks one model among its GGUF files."""

import os
import re
from pathlib import PurePosixPath
from urllib.parse import unquote

from pykls.gguf.shards import model_stem, shard_names

PREFERRED = ("Q4_K_M", "Q4_K_S", "Q4_0", "Q5_K_M", "Q6_K", "Q8_0")
_TAG = re.compile(
    r"(?:^|[-._])((?:UD-)?(?:[IT]?Q\d(?:_[A-Z0-9]{1,3})*|(?:MX|NV)FP4(?:_MOE)?|BF16|FP?16|FP?32))(?=$|[-._])",
    re.IGNORECASE,
)
# Projectors, importance matrices and draft heads lie beside models. A model that was made with an
# importance matrix may say so in its name, but then has a quantization tag too.
_COMPANION = re.compile(r"mmproj|(?:^|/)(?:mtp|eagle3|dflash|dspark)[-/]", re.IGNORECASE)
# Further on in a name, these may also mark a whole model that has the head built in.
_MAYBE_DRAFT = re.compile(r"[-._](?:mtp|(?i:eagle3|dflash|dspark))[-._]")
_IMPORTANCE_MATRIX = re.compile(r"^imatrix|imatrix$", re.IGNORECASE)
_REPOSITORY = re.compile(r"(?P<name>\w[\w.-]*/\w[\w.-]*)(?::(?P<tag>[^:]{1,200}))?", re.ASCII)
_ADDRESS = re.compile(
    r"(?:https?://)?(?:www\.)?(?:hf|huggingface)\.co/(?P<name>[^/?#]+/[^/?#]+)"
    r"(?:/(?:tree|blob|resolve)/main(?:/(?P<file>[^?#]+\.gguf)|/[^?#]*)?)?/?"
    r"(?:\?show_file_info=(?P<shown>[^&#]+\.gguf))?(?:[?#&].*)?"
)


def as_repository(model: str | os.PathLike[str]) -> re.Match[str] | None:
    """Its `name` and `tag`, from org/repo[:TAG] or from the address of a page on the hub."""
    if not isinstance(model, str):
        return None
    name = model
    if address := _ADDRESS.fullmatch(model):
        file = address["file"] or address["shown"]
        name = address["name"] + (f":{shard_names(unquote(file))[0]}" if file else "")
    match = _REPOSITORY.fullmatch(name)
    if match is None or os.path.exists(model):  # noqa: PTH110 (Path raises on overlong names)
        return None
    is_missing_file = match["name"].lower().endswith((".gguf", ".safetensors")) and not match["tag"]
    return None if is_missing_file else match


def model_files(listing: list[str]) -> list[str]:
    """The first shard of each model in a repository's listing."""
    names = {shard_names(name)[0] for name in listing if name.lower().endswith(".gguf")}
    models: dict[str, str] = {}
    # A model that is published both whole and split counts once.
    for name in sorted(filter(is_model, names), key=lambda name: (len(name), name)):
        models.setdefault(model_stem(name), name)
    return list(models.values())


def choose(repository: str, models: list[str], tag: str | None) -> str:
    """The model with this quantization tag or file name, or with None a sensible default."""
    if not tag or not any(tag.upper() in _spellings(name) for name in models):
        models = [name for name in models if not _MAYBE_DRAFT.search(name)] or models
    for wanted in [tag] if tag else PREFERRED:
        matches = matching(models, wanted)
        if len(matches) == 1:
            return matches[0]
        if matches:
            raise ValueError(
                f"{repository} has several {wanted} models; put one of these after the colon: "
                + ", ".join(matches)
            )
    if tag is None and len(models) == 1:
        return models[0]
    problem = f"has no {tag} model" if tag else "has no usual default"
    choices = ", ".join(sorted({tag_of(name) or name for name in models}))
    raise ValueError(f"{repository} {problem}; put one of these after the colon: {choices}")


def matching(models: list[str], tag: str) -> list[str]:
    # A publisher's prefix, as in i1-Q4_K_M, or a type that is newer than we are, ends the name.
    endings = (f"-{tag.upper()}", f".{tag.upper()}") if re.search(r"\d", tag) else ()
    return (
        _matches(models, _canonical(tag))
        or _matches(models, f"UD-{tag.upper()}")
        or [name for name in models if _stem(name).upper().endswith(endings)]
    )


def _stem(name: str) -> str:
    return model_stem(PurePosixPath(name).name)


def is_model(name: str) -> bool:
    stem = _stem(name)
    is_matrix = _IMPORTANCE_MATRIX.search(stem) and not re.search(r"Q\d", tag_of(name) or "")
    return not _COMPANION.search(name) and not is_matrix


def tag_of(name: str) -> str | None:
    """The last quantization tag in the file's name, or failing that in its folder's."""
    tags = _TAG.findall(_stem(name)) or _TAG.findall(PurePosixPath(name).parent.name)
    return _canonical(tags[-1]) if tags else None


def _canonical(tag: str) -> str:
    return re.sub(r"^FP(16|32)$", r"F\1", tag.upper())


def _matches(models: list[str], wanted: str) -> list[str]:
    return [name for name in models if wanted in (tag_of(name), *_spellings(name))]


def _spellings(name: str) -> tuple[str, ...]:
    return name.upper(), PurePosixPath(name).name.upper(), _stem(name).upper()
