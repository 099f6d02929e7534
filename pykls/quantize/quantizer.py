"""`pykls quantize`, from a source on disk to the finished files."""

import shutil
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf import Keys

from pykls.backend.graph import trace
from pykls.backend.hparams import check_hparams
from pykls.backend.limits import trained_context
from pykls.backend.llama_quantize import Mix, file_type, quantize
from pykls.backend.stages import Stages
from pykls.convert.resolve import repository_of
from pykls.evaluation.documents import Document
from pykls.evaluation.runner import Runner, RuntimeOptions
from pykls.gguf.atomic import atomic_outputs, check_free_space
from pykls.gguf.digest import sha256_of
from pykls.gguf.rewrite import NewTensor, NewValue, output_paths, rewrite
from pykls.gguf.shards import ModelFile, model_stem, open_model
from pykls.gguf.tables import PREFIX
from pykls.quantize import needs
from pykls.quantize.allocation.costs import Costs, measure_costs
from pykls.quantize.allocation.speed import DecodingTime
from pykls.quantize.check import HeldOutEval, KlReport, closeness, kl_of, new_judge
from pykls.quantize.goals import Goal, TensorTypes
from pykls.quantize.gptq.feedback import CODEBOOK_TYPES, COMPENSATED_TYPES
from pykls.quantize.gptq.matrices import check_weights
from pykls.quantize.gptq.store import Store
from pykls.quantize.gptq.threads import Threads
from pykls.quantize.gptq.walk import SequentialQuantizer, Target
from pykls.quantize.importance import InputSums, write_importance
from pykls.quantize.mixes import Mixes
from pykls.quantize.pow2.plan import make_plan
from pykls.quantize.pow2.writing import write
from pykls.quantize.text import WINDOW_TOKENS, Calibration, gather
from pykls.quantize.work import load_costs, load_text, save_costs, save_text

_FLAT_MIXES = ("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "IQ4_NL")  # whose blocks hold 32 weights
_LARGE_WEIGHTS = 1e9  # such a model writes good enough text in 4 bits


@dataclass(frozen=True)
class Recipe:
    documents: Sequence[Document] | None = None
    dataset: str = "text that the model wrote"
    tokens: int | None = None
    judged_tokens: int = 2048
    pow2: bool = False
    tensor_types: TensorTypes = field(default_factory=TensorTypes)
    keep_split: bool = False
    threads: int = 1
    say: Callable[[str], None] = field(default=lambda _: None)


@dataclass(frozen=True)
class QuantizedFile:
    path: Path  # of the first shard
    type: str  # or the size that was asked for
    plain_type: str  # of llama-quantize's file, with which it was compared
    sha256: str
    size_bytes: int
    bits_per_weight: float
    matrices: int  # of types that can be compensated
    compensated: int  # of the matrices; none if plain rounding did better in the end
    held_out: KlReport


@dataclass(frozen=True)
class Forecast:
    tokens: int
    memory_bytes: int
    cpu_seconds: int
    size_bytes: dict[str, int]  # at most, for each type or size


class Quantizer:
    """Any number of files from one source and one text. What `work` holds is not done again."""

    def __init__(
        self, source: ModelFile, goals: Sequence[Goal], recipe: Recipe, work: Path
    ) -> None:
        _check_source(source)
        self._source, self._goals, self._recipe, self._work = source, goals, recipe, work
        self._mixes = Mixes(source, recipe.tensor_types.of(source), work / "planned")
        self._peers = {goal: self._mixes.peer(goal) for goal in goals}  # which may refuse
        self._length = min(WINDOW_TOKENS, trained_context(source))
        self._stages = Stages(trace(source, self._length), source)
        self._memory = needs.memory(source, self._stages, self._length, recipe.threads)
        self._wanted = recipe.tokens or needs.usual_tokens(self._stages)
        self._stack = ExitStack()
        self._moments: dict[str, InputSums] = {}
        self._tell_of_fallbacks([goal.name for goal in goals if not goal.is_sized])
        for goal in goals:
            if self._mixes.budget(goal) > self._mixes.useful(goal):
                recipe.say(f"{goal.name} is more than this model needs in Q8_0, which it gets.")

    def close(self) -> None:
        self._stack.close()
        self._stages.close()

    def forecast(self) -> Forecast:
        given = self._recipe.documents is not None
        tokens = self._gather(self._wanted).tokens if given else self._wanted
        mixes, goals = self._mixes, self._goals
        measured = len(mixes.choices(goals)) * any(goal.is_sized for goal in goals)
        seconds = needs.cpu_seconds(mixes.weights, tokens, len(goals), measured, not given)
        sizes = {goal.name: mixes.file_size(goal) for goal in goals}
        return Forecast(tokens, int(self._memory.needed(tokens)), seconds, sizes)

    def prepare(self, output: Path) -> None:
        """Refuses before any long work, if memory or disk is short."""
        recipe, wanted, text = self._recipe, self._wanted, load_text(self._work)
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

    def _check_disk(self, output: Path, tokens: int) -> None:
        sizes = [self._mixes.file_size(goal) for goal in self._goals]
        cached = sum(sizes) + 2 * max(sizes) + int(self._memory.each_token * tokens)
        cached -= sum(path.stat().st_size for path in self._work.glob("*/*"))
        is_shared = output.parent.stat().st_dev == self._work.stat().st_dev
        check_free_space(output, sum(sizes) + is_shared * cached)
        check_free_space(self._work / "the work in progress", cached)

    def _gather(self, tokens: int) -> Calibration:
        recipe, copy = self._recipe, self._work / "writer.gguf"

        def gathered(model: ModelFile, exact: bool) -> Calibration:
            with closing(Runner(model, RuntimeOptions(recipe.threads, exact=exact))) as runner:
                return gather(runner, recipe.documents, tokens, recipe.judged_tokens, self._length)

        if recipe.documents is not None:
            return gathered(self._source, False)
        # Writing reads all weights for each token, so a smaller file is much quicker.
        kind = "Q4_K_S" if self._mixes.weights > _LARGE_WEIGHTS else "Q8_0"
        quantize(self._source.path, copy, kind, threads=recipe.threads)
        try:
            return gathered(open_model(copy), True)  # our kernels are quicker with many sequences
        except ValueError:  # they do not cover this model
            return gathered(open_model(copy), False)
        finally:
            copy.unlink()

    @cached_property
    def _judge(self) -> HeldOutEval:
        judging = new_judge(self._source, self.text.judge, self._recipe.threads)
        return self._stack.enter_context(judging)

    @cached_property
    def _costs(self) -> Costs:
        if (costs := load_costs(self._work)) is None:
            choices = self._mixes.choices([goal for goal in self._goals if goal.is_sized])
            with closing(Threads(self._recipe.threads)) as threads:
                costs = measure_costs(
                    self._source, self.text.fit + self.text.tune, choices, threads
                )
            save_costs(self._work, costs)
        return costs

    def make(self, goal: Goal, output: Path) -> QuantizedFile:
        recipe, store, peer = self._recipe, Store(self._work / goal.name), self._peers[goal]
        types = self._mixes.planned(peer.name)
        if goal.is_sized:
            time = DecodingTime(self._source, self._stages)
            types = self._mixes.allocated(goal, self._costs, time)
        target = Target(goal.name, types, recipe.pow2)
        with closing(Threads(recipe.threads)) as threads:
            walk = SequentialQuantizer(
                self._source, self._stages, self.text, target, store, threads
            )
            self._moments = walk.run()
        refs = [self._source.tensors[name] for name in types if store.has(name)]
        compensated = sum(map(store.count_compensated, refs))
        matrices = sum(
            ref.tensor.matrices
            for ref in refs
            if types[ref.name] in COMPENSATED_TYPES and ref.name in self._stages.multiplied
        )

        # Not beside the output, where a killed run would leave whole models to be published.
        with tempfile.TemporaryDirectory(prefix=".pykls-", dir=self._work) as scratch:
            recipe.say(f"Rounding a plain {peer.name} file to compare with.")
            chosen = plain = self._round_plainly(peer, Path(scratch, "plain"))
            scores = plain_scores = self._judge.scores(plain)
            if compensated or goal.is_sized:
                stored = (store.tensor(ref, types[ref.name]) for ref in refs)
                rounded = {ref.name: NewTensor(types[ref.name], ref.chunks()) for ref in stored}
                label = {Keys.General.FILE_TYPE: int(file_type(self._mixes.label(types, peer)))}
                chosen = open_model(
                    rewrite(plain, Path(scratch, "ours.gguf"), None, label, rounded)
                )
                scores = self._judge.scores(chosen)
            if kl_of(scores).mean() >= kl_of(plain_scores).mean():
                chosen, scores, compensated = plain, plain_scores, 0
            paths = output_paths(chosen, output, [each.path for each in self._source.shards])
            with atomic_outputs(paths) as pending:
                for shard, path in zip(chosen.shards, pending, strict=True):
                    shutil.move(shard.path, path)
        made = open_model(paths[0])
        bits = (
            8 * sum(ref.tensor.known_bytes for ref in made.tensors.values()) / self._mixes.weights
        )
        names = made.path, goal.name, peer.name, sha256_of(paths)
        held_out = closeness(scores, plain_scores)
        return QuantizedFile(*names, made.size_bytes, bits, matrices, compensated, held_out)

    def write_importance(self, path: Path) -> None:
        """Once a file has been made."""
        chunks = self.text.tokens // self._length
        write_importance(path, self._moments, self._recipe.dataset, chunks, self._length)

    def _round_plainly(self, mix: Mix, folder: Path) -> ModelFile:
        """llama-quantize's file. It also has the header, and all that no stage multiplies by."""
        recipe, source = self._recipe, self._source
        folder.mkdir()
        means = {name: moments.means() for name, moments in self._moments.items()}
        # The smallest types need some, though a draft head never runs, nor an embedding multiplies.
        unused = {
            name: np.ones((ref.tensor.matrices, ref.tensor.shape[0]), np.float32)
            for name, ref in source.tensors.items()
            if (name.startswith("blk.") or mix.types.get(name) in CODEBOOK_TYPES)
            and name in self._mixes.planned(mix.name)
            and name not in means
        }
        keeps = recipe.keep_split and len(source.shards) > 1
        quantize(source.path, folder / "stock", mix, means | unused, recipe.threads, None, keeps)
        current = open_model(min(folder.iterdir()))
        if recipe.pow2 and current.quantized_tensors:
            self.write_importance(imatrix := folder / "imatrix")
            plan = make_plan(current, source, imatrix)
            current = _in_place_of(current, write(plan, folder / "pow2", recipe.threads)[0][0])
        entries: dict[str, NewValue] = {
            **_lineage(source),
            "quantize.imatrix.dataset": recipe.dataset,
            "quantize.imatrix.entries_count": len(means),
            "quantize.imatrix.chunks_count": self.text.tokens // self._length,
        }
        # A filter table was fitted to other weights.
        return _in_place_of(current, rewrite(current, folder / "final", PREFIX, entries))


def _in_place_of(old: ModelFile, new: Path) -> ModelFile:
    for shard in old.shards:
        shard.path.unlink()
    return open_model(new)


def _lineage(source: ModelFile) -> dict[str, NewValue]:
    """What the hub shows of a file's origin, where the source does not say it."""
    entries: dict[str, NewValue] = {
        Keys.General.NAME: model_stem(source.path.with_suffix(".gguf").name),
    }
    if Keys.General.BASE_MODEL_COUNT not in source.metadata and (base := repository_of(source)):
        entries[Keys.General.BASE_MODEL_COUNT] = 1
        entries[Keys.General.BASE_MODEL_REPO_URL.format(id=0)] = f"https://huggingface.co/{base}"
    new = {key: value for key, value in entries.items() if key not in source.metadata}
    return new | {Keys.General.TAGS: tags_for(source)}


def tags_for(source: ModelFile) -> list[str]:
    return list(dict.fromkeys([*source.strings(Keys.General.TAGS), "imatrix", "pykls"]))


def _check_source(source: ModelFile) -> None:
    check_hparams(source)
    for ref in source.quantized_tensors:
        if ref.tensor.ggml_type != Type.Q8_0:
            raise ValueError(
                f"{source.path} is quantized already ({ref.name} is {ref.tensor.type_name}), and "
                "its error cannot be undone; give an F16, BF16 or Q8_0 file, or the safetensors"
            )
    for ref in source.tensors.values():
        check_weights(ref)
