"""The half of the converters' study that runs in a Python with PyTorch, and without pykls.

python transformers_side.py tokenizer KIND LLAMA_CPP_FOLDER FOLDER
python transformers_side.py reference CONVERTER FOLDER...
"""

import json
import runpy
import sys
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

transformers, tokenizers = import_module("transformers"), import_module("tokenizers")

_CL100K = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_TEMPLATE = "{% for message in messages %}{{ message.content }}{{ eos_token }}{% endfor %}"


def _vocabulary(source: Path, name: str) -> dict[str, Any]:
    """llama.cpp keeps real vocabularies for its own tests."""
    sys.path.insert(0, str(source / "gguf-py"))
    reader = import_module("gguf").GGUFReader(source / f"models/ggml-vocab-{name}.gguf")
    return {key.rpartition(".")[2]: field.contents() for key, field in reader.fields.items()}


def _added(texts: list[str], **flags: bool) -> list[Any]:
    return [tokenizers.AddedToken(text, normalized=False, **flags) for text in texts]


def _bpe(tokens: list[str], merges: list[str], **options: Any) -> Any:
    ids = {token: index for index, token in enumerate(tokens)}
    pairs = [tuple(merge.split(" ")) for merge in merges]
    known = [pair for pair in pairs if all(part in ids for part in (*pair, "".join(pair)))]
    return tokenizers.Tokenizer(tokenizers.models.BPE(ids, known, **options))


def _write_pieces(path: Path, tokens: list[str], scores: list[float], added: set[str]) -> None:
    proto = import_module("sentencepiece.sentencepiece_model_pb2")
    model, kinds = proto.ModelProto(), proto.ModelProto.SentencePiece
    model.trainer_spec.model_type = proto.TrainerSpec.BPE
    model.trainer_spec.byte_fallback = True
    model.trainer_spec.unk_id = tokens.index("<unk>")
    kind_of = dict.fromkeys(added, kinds.USER_DEFINED) | {"<unk>": kinds.UNKNOWN}
    kind_of |= {f"<0x{byte:02X}>": kinds.BYTE for byte in range(256)}
    for token, score in zip(tokens, scores, strict=True):
        model.pieces.add(piece=token, score=score, type=kind_of.get(token, kinds.NORMAL))
    path.write_bytes(model.SerializeToString())


def _qwen(source: Path, folder: Path) -> Any:
    found = _vocabulary(source, "qwen2")
    _bpe(found["tokens"][:151_643], found["merges"]).model.save(str(folder))
    made = transformers.Qwen2TokenizerFast(
        str(folder / "vocab.json"), str(folder / "merges.txt"), unk_token=None
    )
    made.add_tokens(_added(["<|im_start|>", "<|im_end|>"], special=True))
    made.add_tokens(_added(["<tool_call>", "<|fim_prefix|>", "<think>", "</think>"]))
    made.eos_token = "<|im_end|>"
    return made


def _phi4(source: Path, folder: Path) -> Any:
    """Llama 3's vocabulary starts with the one that Phi-4 has."""
    found, pre = _vocabulary(source, "llama-bpe"), tokenizers.pre_tokenizers
    core = _bpe(found["tokens"][:100_256], found["merges"])
    split = pre.Split(tokenizers.Regex(_CL100K), "isolated")
    core.pre_tokenizer = pre.Sequence([split, pre.ByteLevel(False, use_regex=False)])
    core.decoder = tokenizers.decoders.ByteLevel()
    core.add_tokens(_added(["<|endoftext|>", "<|im_start|>", "<|im_end|>"], special=True))
    return transformers.GPT2TokenizerFast(tokenizer_object=core, eos_token="<|im_end|>")


def _phi3(source: Path, folder: Path) -> Any:
    found, path = _vocabulary(source, "phi-3"), folder / "tokenizer.model"
    _write_pieces(path, found["tokens"][:32_000], found["scores"][:32_000], set())
    made = transformers.LlamaTokenizerFast(
        str(path), legacy=True, add_prefix_space=True, add_bos_token=False
    )
    made.add_tokens(_added(["<|endoftext|>"], special=True))
    made.add_tokens(_added(found["tokens"][32_001:32_011], special=True, rstrip=True))
    made.eos_token = "<|endoftext|>"
    return made


def _mistral(source: Path, folder: Path) -> Any:
    """Llama 2's pieces, read as Mistral 7B's tokenizer reads its own."""
    found, path = _vocabulary(source, "llama-spm"), folder / "tokenizer.model"
    _write_pieces(path, found["tokens"], found["scores"], set())
    return transformers.LlamaTokenizerFast(str(path), legacy=False, add_prefix_space=True)


def _granite(source: Path, folder: Path) -> Any:
    """Granite 3 has StarCoder's vocabulary, with which Refact's starts."""
    found, pre = _vocabulary(source, "refact"), tokenizers.pre_tokenizers
    core = _bpe(found["tokens"][:49_152], found["merges"])
    core.pre_tokenizer = pre.Sequence([pre.Digits(individual_digits=True), pre.ByteLevel(False)])
    core.decoder = tokenizers.decoders.ByteLevel()
    core.add_tokens(_added(found["tokens"][:19], special=True))
    return transformers.GPT2TokenizerFast(tokenizer_object=core)


def _gemma(source: Path, folder: Path) -> Any:
    """Gemma 4's pieces and merges, with added tokens of the kinds that Gemma 3 has."""
    found, decoders = _vocabulary(source, "gemma-4"), tokenizers.decoders
    tokens = found["tokens"]
    tokens[105:107] = ["<start_of_turn>", "<end_of_turn>"]
    special = tokens[:4] + tokens[105:107]
    plain = tokens[4:105] + tokens[107:238] + tokens[255_968:255_999]
    scores = [-float(index) for index in range(len(tokens))]
    _write_pieces(folder / "tokenizer.model", tokens, scores, set(plain))
    core = _bpe(tokens, found["merges"], byte_fallback=True, unk_token="<unk>")
    core.normalizer = tokenizers.normalizers.Replace(" ", "\u2581")
    core.decoder = decoders.Sequence([decoders.Replace("\u2581", " "), decoders.ByteFallback()])
    core.add_tokens(_added(plain) + _added([*special, "<image_soft_token>"], special=True))
    return transformers.GemmaTokenizerFast(tokenizer_object=core)


def write_tokenizer(kind: str, source: Path, folder: Path) -> None:
    makers = (_qwen, _phi3, _phi4, _mistral, _granite, _gemma)
    made = {maker.__name__: maker for maker in makers}[f"_{kind}"](source, folder)
    made.chat_template = _TEMPLATE
    made.save_pretrained(folder)


def run_converter(script: Path, folder: Path) -> None:
    """In this process, since its imports take longer than a tiny model does."""
    sys.path.insert(0, str(script.parent))
    output = folder / "upstream.gguf"
    sys.argv = [str(script), str(folder), "--outtype", "f16", "--outfile", str(output)]
    runpy.run_path(str(script), run_name="__main__")


def write_reference(folder: Path) -> None:
    """The answers to `questions.json`: the ids of its texts, and the logits of its prompt."""
    torch, questions = import_module("torch"), json.loads((folder / "questions.json").read_text())
    ids = transformers.AutoTokenizer.from_pretrained(folder)(questions["texts"])["input_ids"]
    (folder / "ids.json").write_text(json.dumps(ids))
    name = json.loads((folder / "config.json").read_text())["architectures"][0]
    model = getattr(transformers, name).from_pretrained(folder, attn_implementation="eager")
    if (unfused := folder / "unfused.safetensors").is_file():  # 4.57 reads no fused experts
        model.load_state_dict(import_module("safetensors.torch").load_file(unfused))
    with torch.no_grad():
        np.save(folder / "logits.npy", model(torch.tensor([questions["prompt"]])).logits[0].numpy())


if __name__ == "__main__":
    if sys.argv[1] == "tokenizer":
        write_tokenizer(sys.argv[2], Path(sys.argv[3]), Path(sys.argv[4]))
    else:
        converter, *folders = map(Path, sys.argv[2:])
        for each in folders:
            run_converter(converter, each)
            write_reference(each)
