"""`pykls quantize`, from a source on disk to the finished files."""

import shutil
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from gguf import GGMLQuantizationType as Type
from gguf import Keys

from pykls.backend.graph import trace
from pykls.backend.hparams import check_hparams
from pykls.backend.limits import trained_context
from pykls.backend.stages import Stages
from pykls.convert.quantize import planned_types, quantize
from pykls.evaluation.documents import Document
from pykls.evaluation.runner import Machine, Runner
from pykls.gguf.atomic import atomic_output, check_free_space
from pykls.gguf.header import data_bytes
from pykls.gguf.rewrite import NewValue, copy_span, rewrite
from pykls.gguf.shards import ModelFile, model_stem, open_model
from pykls.gguf.tables import PREFIX
from pykls.quantize import needs
from pykls.quantize.check import Closeness, Judge, closeness, kl_of, new_judge
from pykls.quantize.compensation.feedback import COMPENSATED_TYPES
from pykls.quantize.compensation.matrices import check_weights
from pykls.quantize.compensation.store import Store
from pykls.quantize.compensation.threads import Threads
from pykls.quantize.compensation.walk import Target, Walk
from pykls.quantize.importance import InputSums, write_importance
from pykls.quantize.plan import make_plan
from pykls.quantize.scales import is_quantized
from pykls.quantize.text import WINDOW_TOKENS, Calibration, gather
from pykls.quantize.work import load_text, save_text
from pykls.quantize.writing import write

_FLAT_MIXES = ("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "IQ4_NL")  # whose blocks hold 32 weights
_LARGE_WEIGHTS = 1e9  # such a model writes good enough text in 4 bits


@dataclass(frozen=True)
class Recipe:
    documents: Sequence[Document] | None = None
    dataset: str = "text that the model wrote"
    tokens: int | None = None
    judged_tokens: int = 2048
    pow2: bool = False
    threads: int = 1
    say: Callable[[str], None] = field(default=lambda _: None)


@dataclass(frozen=True)
class Product:
    path: Path
    type: str
    size_bytes: int
    bits_per_weight: float
    matrices: int  # of types that can be compensated
    compensated: int  # of the matrices; none if plain rounding did better in the end
    held_out: Closeness


class Quantizer:
    """Any number of types from one source and one text. What `work` holds is not done again."""

    def __init__(self, source: ModelFile, recipe: Recipe, work: Path) -> None:
        _check_source(source)
        self._source, self._recipe, self._work = source, recipe, work
        self._length = min(WINDOW_TOKENS, trained_context(source))
        self._stages = Stages(trace(source, self._length), source)
        self._memory = needs.memory(source, self._stages, self._length, recipe.threads)
        self._weights = sum(ref.tensor.elements for ref in source.tensors.values())
        self._stack = ExitStack()
        self._moments: dict[str, InputSums] = {}

    def close(self) -> None:
        self._stack.close()

    def prepare(self, type_names: Sequence[str], output: Path) -> None:
        """Refuses before any long work, if memory or disk is short."""
        recipe, scratch = self._recipe, self._work / "planned"
        self._types = {name: planned_types(self._source.path, scratch, name) for name in type_names}
        self._tell_of_fallbacks(type_names)
        wanted = recipe.tokens or needs.usual_tokens(self._stages)
        text = load_text(self._work)
        if not text and recipe.documents is not None:
            text = self._gather(wanted)  # which is quick, and may give fewer tokens
        tokens = text.tokens if text else wanted
        self._memory.check(tokens)
        self._check_disk(output, tokens)
        if tokens + self._length <= wanted:
            recipe.say(f"The text gives {tokens:,} tokens; {wanted:,} would give a closer file.")
        needed = self._memory.needed(tokens) / 1e9
        recipe.say(f"Quantizing on {tokens:,} tokens needs about {needed:.1f} GB of memory.")
        self.text = text or self._gather(wanted)
        save_text(self._work, self.text)

    def _tell_of_fallbacks(self, type_names: Sequence[str]) -> None:
        names = {name for stage in self._stages.all for name in stage.names}
        lengths = [self._source.tensors[name].tensor.shape4[0] for name in names]
        for block in (32, 256):
            asked = [name for name in type_names if (name in _FLAT_MIXES) == (block == 32)]
            if asked and (count := sum(length % block > 0 for length in lengths)):
                self._recipe.say(
                    f"{count:,} of {len(names):,} tensors have rows that are no multiple of "
                    f"{block}. In {', '.join(asked)} they get larger types, as from llama-quantize."
                )

    def _size(self, types: Mapping[str, int]) -> int:
        return sum(
            data_bytes(types.get(name, ref.tensor.ggml_type), ref.tensor.elements)
            for name, ref in self._source.tensors.items()
        )

    def _check_disk(self, output: Path, tokens: int) -> None:
        sizes = [self._size(types) for types in self._types.values()]
        cached = sum(sizes) + 2 * max(sizes) + int(self._memory.each_token * tokens)
        cached -= sum(path.stat().st_size for path in self._work.glob("*/*"))
        is_shared = output.parent.stat().st_dev == self._work.stat().st_dev
        check_free_space(output, sum(sizes) + is_shared * cached)
        check_free_space(self._work / "the work in progress", cached)

    def _gather(self, tokens: int) -> Calibration:
        recipe, writer = self._recipe, self._source
        copy = self._work / "writer.gguf"
        if recipe.documents is None:
            # Writing reads all weights for each token, so a smaller file is much quicker.
            kind = "Q4_0" if self._weights > _LARGE_WEIGHTS else "Q8_0"
            quantize(writer.path, copy, kind, threads=recipe.threads)
            writer = open_model(copy)
        with closing(Runner(writer, Machine(recipe.threads))) as runner:
            text = gather(runner, recipe.documents, tokens, recipe.judged_tokens, self._length)
        copy.unlink(missing_ok=True)
        return text

    @cached_property
    def _judge(self) -> Judge:
        judging = new_judge(self._source, self.text.judge, self._recipe.threads)
        return self._stack.enter_context(judging)

    def make(self, type_name: str, output: Path) -> Product:
        recipe, store = self._recipe, Store(self._work / type_name)
        target = Target(type_name, self._types[type_name], recipe.pow2)
        with closing(Threads(recipe.threads)) as threads:
            self._moments = Walk(
                self._source, self._stages, self.text, target, store, threads
            ).run()
        refs = [self._source.tensors[name] for name in target.types if store.has(name)]
        compensated = sum(map(store.count_compensated, refs))
        refs = [ref for ref in refs if target.types[ref.name] in COMPENSATED_TYPES]

        # Not beside the output, where a killed run would leave whole models to be published.
        with tempfile.TemporaryDirectory(prefix=".pykls-", dir=self._work) as scratch:
            plain = self._round_plainly(type_name, Path(scratch))
            ours = Path(scratch, f"compensated {type_name}")
            chosen = plain_scores = self._judge.scores(plain)
            if compensated:
                shutil.copyfile(plain, ours)
                _put_in(store, target, open_model(ours))
                chosen = self._judge.scores(ours)
            if kl_of(chosen).mean() >= kl_of(plain_scores).mean():
                chosen, compensated = plain_scores, 0
            with atomic_output(output) as pending:
                shutil.move(ours if compensated else plain, pending)
        size, matrices = output.stat().st_size, sum(ref.tensor.matrices for ref in refs)
        bits = 8 * self._size(target.types) / self._weights
        found = closeness(chosen, plain_scores)
        return Product(output, type_name, size, bits, matrices, compensated, found)

    def write_importance(self, path: Path) -> None:
        """Once a file has been made."""
        chunks = self.text.tokens // self._length
        write_importance(path, self._moments, self._recipe.dataset, chunks, self._length)

    def _round_plainly(self, type_name: str, folder: Path) -> Path:
        """llama-quantize's file. It also has the header, and all that no stage multiplies by."""
        recipe, current, result = self._recipe, folder / "stock", folder / f"plain {type_name}"
        recipe.say(f"Rounding a plain {type_name} file to compare with.")
        means = {name: moments.means() for name, moments in self._moments.items()}
        quantize(self._source.path, current, type_name, means, recipe.threads)
        if recipe.pow2 and any(map(is_quantized, open_model(current).tensors.values())):
            self.write_importance(imatrix := folder / "imatrix")
            write(make_plan(open_model(current), self._source, imatrix), result, recipe.threads)
            result.replace(current)
        entries: dict[str, NewValue] = {
            "quantize.imatrix.dataset": recipe.dataset,
            "quantize.imatrix.entries_count": len(means),
            "quantize.imatrix.chunks_count": self.text.tokens // self._length,
        }
        if Keys.General.NAME not in self._source.metadata:
            entries[Keys.General.NAME] = model_stem(self._source.path.with_suffix(".gguf").name)
        # A filter table was fitted to other weights.
        rewrite(open_model(current), result, PREFIX, entries)
        current.unlink()
        return result


def _check_source(source: ModelFile) -> None:
    check_hparams(source)
    for name, ref in source.tensors.items():
        if is_quantized(ref) and ref.tensor.ggml_type != Type.Q8_0:
            raise ValueError(
                f"{source.path} is quantized already ({name} is {ref.tensor.type_name}), and its "
                "error cannot be undone; give an F16, BF16 or Q8_0 file, or the safetensors"
            )
    for ref in source.tensors.values():
        check_weights(ref)


def _put_in(store: Store, target: Target, model: ModelFile) -> None:
    with model.path.open("r+b") as file:
        for name, ref in model.tensors.items():
            if store.has(name):
                if ref.tensor.ggml_type != target.types[name]:
                    raise RuntimeError(f"ggml gave {name} another type than it had planned")
                file.seek(ref.start)
                with store.tensor(ref, target.types[name]).path.open("rb") as rounded:
                    copy_span(rounded, file, range(ref.tensor.known_bytes))
