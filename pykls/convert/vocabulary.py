"""The tokenizer of a hub model, as GGUF metadata that gives the same token ids."""

import json
import logging
import re
import tempfile
import unicodedata
import warnings
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import gguf
import tokenizers

from pykls._text import decode_text
from pykls.backend.model import trial_load
from pykls.backend.vocab import Vocab
from pykls.convert.architectures.base import Architecture
from pykls.convert.checkpoint import read_json
from pykls.convert.config import USE_UPSTREAM
from pykls.gguf.atomic import naming_full_disk

# llama.cpp knows the rules that split text into words by name only. Rather than recognise a
# tokenizer's rules, we try the names, and keep the first that gives the tokenizer's own ids.
_SPLITTING_RULES = (
    "gpt-2",
    "smollm",
    "llama-bpe",
    "qwen2",
    "tekken",
    "gpt-4o",
    "falcon",
    "deepseek-llm",
    "deepseek-coder",
)
_PROBE = (
    "It's what they'LL say, isn't it? I'M sure: \"No!\"\n\n\nNext.\r\n\tTabbed  twice   thrice \n"
    "7 42 365 2024 31415 271828 1,000,000.25  8   9\n 10 x1y22z333 (a+b)==c; f(x)->{y}...\n/usr/bin"
    " camelCaseName snake_case HTTPServer na\u00efve caf\u00e9 Stra\u00dfe \u043c\u0438\u0440 "
    "\u4f60\u597d\uff0c\u4e16\u754c \u3053\u3093\u306b\u3061\u306f \U0001f642\U0001f680 \u20ac5 end"
)
_PROBE_VOCABULARY_SAMPLE = 2000
# Publishers often forget to mark these, and llama.cpp would then read and print them as text.
_LOOKS_SPECIAL = re.compile(
    r"<\|.*\|>|<\uff5c.*\uff5c>|<unused.*>|<pad>|<mask>|<2mass>|\[@BOS@\]", re.DOTALL
)
# A GGUF can name this many end tokens. llama.cpp knows others by their text.
_END_ROLES = ("eos", "eot", "eom")
# Gemma 3's tokenizer has this even where the model has no row for it.
_IMAGE_TOKEN = "<image_soft_token>"
# In a model of such a name, llama.cpp strips whitespace after added tokens, and needs these.
_PHI3_NAME = re.compile(r"(phi)-?(3)", re.IGNORECASE)
_PHI3_TOKENS = {"<unk>", "<s>", "</s>", "<|endoftext|>"}


class Vocabulary:
    def __init__(self, folder: Path, architecture: Architecture, end_tokens: Sequence[int]) -> None:
        self._architecture, size = architecture, architecture.vocabulary_size
        self._tokenizer = read_json(folder / "tokenizer.json")
        self._reference = _load_reference(self._tokenizer, folder)
        model = self._tokenizer["model"]
        if model.get("type", "BPE") != "BPE" or "merges" not in model:
            raise ValueError(f"only BPE tokenizers are supported; {USE_UPSTREAM}")
        self._sentencepiece = bool(model.get("byte_fallback"))
        self._merges = [
            pair.split(" ") if isinstance(pair, str) else pair for pair in model["merges"]
        ]
        self._special = _special_tokens(folder, self._tokenizer, size)
        path = folder / "tokenizer_config.json"
        self._settings = read_json(path) if path.is_file() else {}
        self._added = [
            token
            for token in self._tokenizer.get("added_tokens", [])
            if token["id"] < size or token["content"] != _IMAGE_TOKEN
        ]
        self._tokens, self._types = self._list_tokens(size, _marked_special(self._settings))
        self._variant = self._matching_variant()
        self._name_end_tokens(end_tokens)

    def write(self, writer: gguf.GGUFWriter) -> None:
        self._write_variant(writer, self._variant)

    def fitting_name(self, name: str) -> str:
        """`name`, changed if need be so that llama.cpp strips whitespace as the tokenizer does."""
        if self._architecture.copies_tokenizer:
            return name
        if any(token.get("rstrip") for token in self._added) and {*self._tokens} >= _PHI3_TOKENS:
            return name if _PHI3_NAME.search(name) else f"{name} (phi3)"
        return _PHI3_NAME.sub(r"\1 \2", name)

    def _list_tokens(self, size: int, marked: set[str]) -> tuple[list[str], list[int]]:
        entries = {
            index: (text, gguf.TokenType.NORMAL)
            for text, index in self._tokenizer["model"]["vocab"].items()
        }
        for added in self._added:
            text = added["content"]
            is_control = added["special"] or text in marked or _LOOKS_SPECIAL.fullmatch(text)
            kind = gguf.TokenType.CONTROL if is_control else gguf.TokenType.USER_DEFINED
            if self._sentencepiece and not is_control and not self._architecture.copies_tokenizer:
                # llama.cpp matches and prints these as they stand, as for Gemma's runs of spaces.
                text = text.replace("\u2581", " ")
            entries[added["id"]] = (text, kind)
        if max(entries) >= size:
            raise ValueError(f"the tokenizer has id {max(entries)}, but vocab_size is {size}")
        if self._sentencepiece:
            byte_names = {f"<0x{byte:02X}>" for byte in range(256)}
            byte_ids = {index: text for index, (text, _) in entries.items() if text in byte_names}
            if len(byte_ids) != len(byte_names):
                raise ValueError(f"the tokenizer lacks some byte tokens; {USE_UPSTREAM}")
            entries |= {index: (text, gguf.TokenType.BYTE) for index, text in byte_ids.items()}
        padded = [entries.get(i, (f"[PAD{i}]", gguf.TokenType.UNUSED)) for i in range(size)]
        return [text for text, _ in padded], [int(kind) for _, kind in padded]

    def _write_variant(self, writer: gguf.GGUFWriter, variant: str | bool) -> None:
        """`variant` names the splitting rules, or for SentencePiece says if a space is prefixed."""
        writer.add_token_list(self._tokens)
        writer.add_token_types(self._types)
        if isinstance(variant, str):
            writer.add_tokenizer_model("gpt2")
            writer.add_tokenizer_pre(variant)
            writer.add_token_merges([" ".join(pair) for pair in self._merges])
        else:
            writer.add_tokenizer_model("llama")
            writer.add_tokenizer_pre("default")
            writer.add_add_space_prefix(variant)
            writer.add_token_scores(self._merge_scores())
        self._special.add_special_token.update(self._markers_added())
        self._special.add_to_gguf(writer, quiet=True)

    def _merge_scores(self) -> list[float]:
        """SentencePiece merges the best-scored piece first, so an earlier merge scores higher."""
        ranks: dict[str, int] = {}
        for rank, pair in enumerate(self._merges):
            ranks.setdefault("".join(pair), rank)
        return [-float(ranks.get(text, len(self._merges))) for text in self._tokens]

    def _markers_added(self) -> dict[str, bool]:
        """Whether the tokenizer puts its own tokens before and after a text."""
        bare = self._encode("a")
        marked = list(self._reference.encode("a", add_special_tokens=True).ids)
        added = {"bos": marked[: len(bare)] != bare, "eos": marked[-len(bare) :] != bare}
        # These classes of transformers put their settings before what tokenizer.json says.
        overrides = str(self._settings.get("tokenizer_class")).startswith(("Llama", "Gemma"))
        if overrides and not self._architecture.copies_tokenizer:
            return {r: bool(self._settings.get(f"add_{r}_token", added[r])) for r in added}
        return added

    def _encode(self, text: str) -> list[int]:
        return list(self._reference.encode(text, add_special_tokens=False).ids)

    def _matching_variant(self) -> str | bool:
        ordinary = [i for i, kind in enumerate(self._types) if kind == gguf.TokenType.NORMAL]
        sample = ordinary[256 :: max(1, len(ordinary) // _PROBE_VOCABULARY_SAMPLE)]
        # Qwen's tokenizer composes accents first, which llama.cpp's BPE does not.
        probe = unicodedata.normalize("NFC", _PROBE + self._reference.decode(sample))
        expected = self._encode(probe)
        rules = tuple(dict.fromkeys((*self._architecture.splitting_rules, *_SPLITTING_RULES)))
        variants = (True, False) if self._sentencepiece else rules
        for variant in variants:
            with self._loaded(variant) as vocab:
                if vocab.tokenize(probe.encode(), add_special=False) == expected:
                    return variant
        raise ValueError(f"llama.cpp would split text unlike this tokenizer; {USE_UPSTREAM}")

    def _name_end_tokens(self, tokens: Sequence[int]) -> None:
        """The tokenizer's own keeps its role. The other roles go to those that need one."""
        roles = self._special.special_token_ids
        if tokens:
            roles.setdefault("eos", tokens[0])
        while others := [token for token in tokens if token not in map(roles.get, _END_ROLES)]:
            with self._loaded(self._variant) as vocab:
                unknown = [token for token in others if not vocab.is_eog(token)]
            if not unknown:
                return
            if not (free := [role for role in _END_ROLES if role not in roles]):
                names = ", ".join(self._tokens[token] for token in unknown)
                message = f"a GGUF can name only three end tokens, so {names} will not end text"
                warnings.warn(message, stacklevel=2)
                return
            roles[free[0]] = unknown[0]

    @contextmanager
    def _loaded(self, variant: str | bool) -> Iterator[Vocab]:
        with _scratch_folder() as folder:
            path = folder / "vocabulary.gguf"
            writer = gguf.GGUFWriter(path, "llama")
            self._write_variant(writer, variant)
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.close()
            with closing(trial_load(path, vocab_only=True)) as model:
                yield model.vocab


@contextmanager
def _scratch_folder() -> Iterator[Path]:
    with naming_full_disk(tempfile.gettempdir()), tempfile.TemporaryDirectory() as name:
        yield Path(name)


def _marked_special(settings: dict[str, Any]) -> set[str]:
    """The added tokens that tokenizer_config.json calls special, whatever tokenizer.json says."""
    added = settings.get("added_tokens_decoder")
    entries = added.values() if isinstance(added, dict) else ()
    return {
        str(each.get("content"))
        for each in entries
        if isinstance(each, dict) and each.get("special")
    }


def _load_reference(tokenizer: dict[str, Any], folder: Path) -> Any:
    try:
        loaded: Any = tokenizers.Tokenizer.from_str(
            json.dumps(tokenizer | {"truncation": None, "padding": None})
        )
        # From version 1.0 on, only a compiled tokenizer encodes.
        return loaded.compile() if hasattr(loaded, "compile") else loaded
    except Exception as error:  # the library raises the bare class
        raise ValueError(f"{folder / 'tokenizer.json'} cannot be read: {error}") from None


def _special_tokens(folder: Path, tokenizer: dict[str, Any], size: int) -> gguf.SpecialVocab:
    """Let `gguf` find the special tokens and chat templates, in clean copies of the files."""
    with _scratch_folder() as clean:
        (clean / "tokenizer.json").write_text(json.dumps(tokenizer | {"model": {}}))
        for settings in ("config.json", "tokenizer_config.json", "chat_template.json"):
            if (folder / settings).is_file():
                (clean / settings).write_text(json.dumps(read_json(folder / settings)))
        templates = [*folder.glob("chat_template.jinja"), *folder.glob("additional_chat*/*.jinja")]
        for template in templates:
            copy = clean / template.relative_to(folder)
            copy.parent.mkdir(exist_ok=True)
            copy.write_bytes(decode_text(template.read_bytes(), str(template)).encode())
        log = logging.getLogger("gguf.vocab")
        log.addFilter(_is_about_one_text)
        try:
            return gguf.SpecialVocab(clean, n_vocab=size)
        finally:
            log.removeFilter(_is_about_one_text)


def _is_about_one_text(record: logging.LogRecord) -> bool:
    """`gguf` warns of how Gemma joins a pair of texts, which only a reranker would do."""
    return "TemplateProcessing<pair>" not in record.getMessage()
