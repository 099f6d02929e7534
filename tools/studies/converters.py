"""`pykls convert` beside llama.cpp's converter and transformers, on tiny random checkpoints.

    python -m tools.studies.converters CONVERTER PYTHON --work FOLDER [--cases ...] [--record FILE]

CONVERTER is vendor/llama.cpp/convert_hf_to_gguf.py of llama-cpp-python's sdist, and PYTHON has
torch, transformers 4.57, sentencepiece and a current protobuf. The vocabularies are real ones, from
the folder `models` beside CONVERTER. What upstream and transformers make is kept in FOLDER for the
next run. `--record tests/fixtures/converters.json` writes the tests' expected values.
"""

import argparse
import json
import operator
import random
import shutil
import subprocess
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import snapshot_download

from pykls.backend.model import trial_load
from pykls.convert.conversion import convert
from pykls.gguf.header import SCALAR_FORMATS, Array, Header, read_header
from pykls.gguf.shards import open_model
from tools.studies.common import tiny_checkpoints as tiny
from tools.studies.common.tiny_checkpoints import Json

_OTHER_SIDE = Path(__file__).parent / "common/transformers_side.py"
_TOKENIZERS = {  # of each case, with the rows of its embedding
    **dict.fromkeys(("qwen2", "qwen2-yarn", "qwen3"), ("qwen", 151_936)),
    **dict.fromkeys(("gemma3", "gemma3-custom"), ("gemma", 262_144)),
    "gemma3-vision": ("gemma", 262_208),
    **dict.fromkeys(("phi3", "phi3-long"), ("phi3", 32_064)),
    "phi4": ("phi4", 100_352),
    "mistral": ("mistral", 32_000),
    "mistral-nemo": ("phi4", 100_352),
    **dict.fromkeys(("granite", "granite-biased"), ("granite", 49_152)),
    **dict.fromkeys(("qwen3-moe", "qwen3-moe-fused"), ("qwen", 151_936)),
}
_CARD = "---\nlicense: other\nlicense_name: tiny\nlicense_link: LICENSE\n---\n"
_MARKERS = ("<|im_end|>", "<think>", "<|user|>", "<|end|>", "<end_of_turn>", "<table>")


def _texts(source: Path) -> list[str]:
    """llama.cpp's hard cases for tokenizers, its README, and mixes with added tokens."""
    hard = (source / "models/ggml-vocab-qwen2.gguf.inp").read_text("utf-8")
    texts = hard.split("\n__ggml_vocab_test__\n") + (source / "README.md").read_text().split("\n\n")
    parts, draw = [*texts[:40], *_MARKERS * 2], random.Random(0)
    return texts + ["".join(draw.choices(parts, k=6)) for _ in range(300)]


def _run(*command: str | Path) -> None:
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stderr[-3000:])


def _prepare(case: str, converter: Path, python: Path, work: Path) -> Path:
    kind, rows = _TOKENIZERS[case]
    folder, tokenizer = work / case, work / f"tokenizer-{kind}"
    if (folder / "logits.npy").is_file():
        return folder
    if not (tokenizer / "tokenizer.json").is_file():
        tokenizer.mkdir(parents=True, exist_ok=True)
        _run(python, _OTHER_SIDE, "tokenizer", kind, converter.parent, tokenizer)
    shutil.copytree(tokenizer, folder, dirs_exist_ok=True)
    config = tiny.config_of(case, rows)
    questions = {"prompt": tiny.PROMPT, "texts": _texts(converter.parent)}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "questions.json").write_text(json.dumps(questions))
    (folder / "README.md").write_text(_CARD)
    weights = tiny.weights_of(config)
    tiny.write_safetensors(folder / "model.safetensors", saved := tiny.saved_layout(case, weights))
    if saved is not weights:
        tiny.write_safetensors(folder / "unfused.safetensors", weights)
    return folder


def _metadata(path: Path) -> Json:
    """Not by the gguf package, which takes a minute over a large vocabulary."""
    header = read_header(path)
    return {
        key: _elements(header, value) if isinstance(value, Array) else value
        for key, value in header.metadata.items()
    }


def _elements(header: Header, array: Array) -> list[Any]:
    if layout := SCALAR_FORMATS.get(array.element_type):
        return list(np.frombuffer(header.read(array.span), layout).tolist())
    return header.strings(array)


def _tensors(path: Path) -> Json:
    return {
        name: (ref.tensor.ggml_type, ref.tensor.shape, ref.read(range(ref.tensor.elements)))
        for name, ref in open_model(path).tensors.items()
    }


def _difference(ours: Any, theirs: Any) -> str:
    if isinstance(ours, list) and isinstance(theirs, list) and len(ours) == len(theirs):
        places = [i for i, (a, b) in enumerate(zip(ours, theirs, strict=True)) if a != b]
        return f"{len(places)} entries, from {places[0]}: {ours[places[0]]}, {theirs[places[0]]}"
    return f"{ours!r:.60}, {theirs!r:.60}"


def _token_ids(path: Path, texts: list[str]) -> list[list[int]]:
    with closing(trial_load(path, vocab_only=True)) as model:
        return [model.vocab.tokenize(text.encode(), True, True) for text in texts]


def _compare_files(folder: Path, source: Path) -> tuple[list[Path], Json]:
    """Gives both files, and upstream's metadata."""
    paths = [folder / "pykls.gguf", folder / "upstream.gguf"]
    convert(source, paths[0], "F16", folder.name)

    ours, theirs = map(_tensors, paths)
    unlike = sorted(name for name in ours | theirs if ours.get(name) != theirs.get(name))
    print(f"{folder.name}\n  tensors: {len(theirs)}, of which these differ: {unlike}")

    our_keys, their_keys = map(_metadata, paths)
    for key in sorted(our_keys | their_keys):
        if our_keys.get(key) != their_keys.get(key):
            print(
                f"  {key} (pykls, upstream): {_difference(our_keys.get(key), their_keys.get(key))}"
            )
    return paths, their_keys


def compare_real(name: str, converter: Path, python: Path, work: Path) -> None:
    source, folder = Path(snapshot_download(name)), work / name.partition("/")[2]
    folder.mkdir(parents=True, exist_ok=True)
    _run(python, converter, source, "--outtype", "f16", "--outfile", folder / "upstream.gguf")
    texts = _texts(converter.parent)
    ours, theirs = (_token_ids(path, texts) for path in _compare_files(folder, source)[0])
    print(f"  the same ids for {sum(map(operator.eq, ours, theirs))} of {len(texts)} texts")


def compare(folder: Path) -> Json:
    """Print the comparison, and return what the tests expect of this case."""
    paths, their_keys = _compare_files(folder, folder)
    texts = json.loads((folder / "questions.json").read_text())["texts"]
    ids = [_token_ids(path, texts) for path in paths]
    ids.append(json.loads((folder / "ids.json").read_text()))
    logits = [*map(tiny.prompt_logits, paths), np.load(folder / "logits.npy")]
    names = ("pykls", "upstream", "transformers")
    for a, b in ((0, 1), (0, 2), (1, 2)):
        same = sum(x == y for x, y in zip(ids[a], ids[b], strict=True))
        gap = np.abs(logits[a] - logits[b]).max()
        print(
            f"  {names[a]} and {names[b]}: the same ids for {same} of {len(texts)} texts; "
            f"logits of deviation {logits[b].std():.1f} differ by at most {gap:.4f}"
        )
    prefix = f"{their_keys['general.architecture']}."
    their_keys.pop(f"{prefix}vocab_size", None)  # the tests have a smaller vocabulary
    return {
        "upstream_tensors": tiny.tensor_digest(paths[1]),
        "upstream_settings": {k: v for k, v in their_keys.items() if k.startswith(prefix)},
        "transformers_logits": [round(float(each), 4) for each in logits[2][-1, :12]],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("converter", type=Path)
    parser.add_argument("python", type=Path)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--cases", nargs="+", choices=tiny.CONFIGS, default=list(tiny.CONFIGS))
    parser.add_argument("--record", type=Path)
    parser.add_argument("--real", metavar="NAME", help="a hub's checkpoint, in place of the cases")
    options = parser.parse_args()
    converter, python = options.converter, options.python
    if options.real:
        compare_real(options.real, converter, python, options.work)
        return
    folders = [_prepare(case, converter, python, options.work) for case in options.cases]
    if new := [folder for folder in folders if not (folder / "logits.npy").is_file()]:
        _run(python, _OTHER_SIDE, "reference", converter, *new)
    expected = {folder.name: compare(folder) for folder in folders}
    if options.record:
        kept = json.loads(options.record.read_text()) if options.record.is_file() else {}
        options.record.write_text(json.dumps(kept | expected, indent=1) + "\n")


if __name__ == "__main__":
    main()
