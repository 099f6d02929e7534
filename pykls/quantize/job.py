"""A whole run of the quantizer, from the source's name to the files and their card."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from gguf import Keys

from pykls._checks import check_integer
from pykls._native.cpu import usable_cores
from pykls._text import read_text
from pykls.backend.log import quiet_log
from pykls.convert.conversion import convert
from pykls.convert.fetching import checkpoint_folder, unquantized_in
from pykls.convert.resolve import open_named, repository_name
from pykls.evaluation.documents import split_documents
from pykls.gguf.atomic import check_not_in_use, check_output
from pykls.gguf.rewrite import check_not_input, check_replaceable, shard_paths
from pykls.gguf.shards import ModelFile, open_model
from pykls.hub.quants import as_repository
from pykls.quantize import card
from pykls.quantize.goals import Goal, TensorTypes
from pykls.quantize.needs import MOST_TOKENS
from pykls.quantize.quantizer import Forecast, QuantizedFile, Quantizer, Recipe
from pykls.quantize.text import FEWEST_TOKENS
from pykls.quantize.work import work_folder

AnyPath = str | os.PathLike[str]

_JUDGED_FOR_A_RELEASE = 6144
_LONGEST_NAME = 60
_MOST_THREADS = 1024


def quantize_model(
    source: AnyPath,
    output: AnyPath,
    *,
    type: str | None = None,
    size: int | str | None = None,
    bpw: float | None = None,
    text: AnyPath | None = None,
    tokens: int | None = None,
    tensor_type: Iterable[str] = (),
    output_tensor_type: str | None = None,
    token_embedding_type: str | None = None,
    pow2: bool = False,
    keep_split: bool = False,
    threads: int | None = None,
    log: Callable[[str], None] = lambda line: None,
) -> QuantizedFile:
    """`pykls quantize` for one file, of a `type`, a `size` or `bpw` bits per weight.

    The other arguments are the command's flags, and `log` gets its remarks.

    Raises:
        ValueError: An argument or the source will not do.
        MemoryError, OSError: Memory, the disk or the network is short.
    """
    if [type, size, bpw].count(None) != 2:
        raise ValueError("give one of type, size and bpw")
    goals = goals_of(*([] if each is None else [each] for each in (type, size, bpw)), pow2=pow2)
    patterns = (tensor_type,) if isinstance(tensor_type, str) else tuple(tensor_type)
    types = TensorTypes(patterns, output_tensor_type, token_embedding_type)
    recipe = Recipe(tokens=tokens, pow2=pow2, tensor_types=types, keep_split=keep_split, say=log)
    job = Job(source, goals, Path(output), recipe, None if text is None else Path(text), threads)
    return job.run()[1][0]


def goals_of(*given: Sequence[object], pow2: bool) -> list[Goal]:
    """From types, sizes and bits per weight."""
    types, sizes, bits = ([str(each) for each in group] for group in given)
    if pow2 and (sizes or bits):
        raise ValueError("--pow2 needs a --type, since a size is met with types that it lacks")
    goals = [*(Goal.of_type(each, pow2) for each in types), *map(Goal.of_size, sizes)]
    return list(dict.fromkeys(goals + [Goal.of_bits(float(each)) for each in bits]))


@dataclass(frozen=True)
class Job:
    source: AnyPath
    goals: Sequence[Goal]
    out: Path | None  # which a forecast may lack
    recipe: Recipe
    text: Path | None = None
    threads: int | None = None
    imatrix: Path | None = None

    def forecast(self) -> Forecast:
        with self._started(is_dry=True) as (_, _, quantizer):
            return quantizer.forecast()

    def run(
        self, made: Callable[[QuantizedFile], None] = lambda _: None
    ) -> tuple[int, list[QuantizedFile]]:
        """The number of tokens that it fitted on, and the files."""
        out = self.out
        assert out
        with self._started() as (source, recipe, quantizer):
            quantizer.prepare(out / card.TABLE if out.is_dir() else out)
            if self._is_release:
                out.mkdir(exist_ok=True)
            files = []
            for goal, path in self._paths(out, source).items():
                files.append(quantizer.make(goal, path))
                made(files[-1])
            if self.imatrix:
                quantizer.write_importance(self.imatrix)
            if self._is_release:
                card.write(out, files, source, quantizer.text, recipe)
            return quantizer.text.tokens, files

    @cached_property
    def _is_release(self) -> bool:
        if (out := self.out) is None or out.is_dir():
            return out is not None
        check_output(out)
        is_file = out.exists() or out.suffix.lower() == ".gguf"
        if is_file and len(self.goals) > 1:
            raise ValueError(f"{out} names a file, and a release needs a folder")
        return not is_file

    @contextmanager
    def _started(self, is_dry: bool = False) -> Iterator[tuple[ModelFile, Recipe, Quantizer]]:
        out, imatrix, is_release = self.out, self.imatrix, self._is_release
        will_make = out.resolve() if out and is_release and not out.exists() else None
        if imatrix and imatrix.parent.resolve() != will_make:
            check_output(imatrix)
        text, recipe = self.text, replace(self.recipe, threads=self.threads or usable_cores())
        check_integer("threads", recipe.threads, 1, _MOST_THREADS)
        if recipe.tokens is not None:
            check_integer("tokens", recipe.tokens, FEWEST_TOKENS, MOST_TOKENS)
        if text:
            dataset = text.name.encode(errors="replace").decode()
            recipe = replace(
                recipe, documents=split_documents(text, read_text(text)), dataset=dataset
            )
        if is_release:
            recipe = replace(recipe, judged_tokens=_JUDGED_FOR_A_RELEASE)
        found = _find(name := os.fspath(self.source))
        inputs = (
            [s.path for s in found.shards] if isinstance(found, ModelFile) else _files_in(found)
        )
        settings = recipe.documents, recipe.tokens, recipe.pow2, recipe.tensor_types
        identity = sorted(goal.name for goal in self.goals), settings, is_release, is_dry
        with quiet_log(), work_folder(inputs, identity, recipe.say) as work:
            source = found if isinstance(found, ModelFile) else _converted(found, name, work)
            if out:
                self._check_outputs(out, source, [*inputs, *filter(None, [text])])
            with closing(Quantizer(source, self.goals, recipe, work)) as quantizer:
                yield source, recipe, quantizer

    def _paths(self, out: Path, source: ModelFile) -> dict[Goal, Path]:
        """As in Llama-3.2-1B-Instruct-Q4_K_M.gguf. A name from the file must be no path."""
        name = str(source.metadata.get(Keys.General.NAME) or source.path.stem).rpartition("/")[2]
        name = re.sub(r"(?i)[-. ](B?FP?16|FP?32|Q8_0)$", "", name)
        name = re.sub(r"[^\w.]+", "-", name)[:_LONGEST_NAME].strip("-.") or "model"
        name += "-pow2" * self.recipe.pow2
        return {g: out / f"{name}-{g.name}.gguf" if self._is_release else out for g in self.goals}

    def _check_outputs(self, out: Path, source: ModelFile, inputs: list[Path]) -> None:
        models = self._paths(out, source).values()
        count = len(source.shards) if self.recipe.keep_split else 1
        kinds = {each: "model" for path in models for each in (path, *shard_paths(path, count))}
        extras = [out / card.TABLE, out / card.PLOT] * self._is_release
        if imatrix := self.imatrix:
            if imatrix.resolve() in {path.resolve() for path in [*kinds, *extras]}:
                raise ValueError(
                    "--save-imatrix names a file that is written anyway; choose another"
                )
            kinds[imatrix] = "imatrix"
        for path in filter(Path.exists, [*kinds, *extras]):
            check_not_input(path, inputs)
            check_replaceable(path, kinds[path]) if path in kinds else check_output(path)
        check_not_in_use(kinds)


def _find(name: str) -> ModelFile | Path:
    """A GGUF, or a folder of safetensors."""
    if remote := as_repository(name):
        return open_named(name) if remote["tag"] else unquantized_in(name)
    path = Path(name).expanduser()
    is_checkpoint = path.is_dir() or path.suffix == ".safetensors"
    return checkpoint_folder(name) if is_checkpoint else open_named(name)


def _files_in(folder: Path) -> list[Path]:
    return sorted([*folder.glob("*.json"), *folder.glob("*.safetensors")])


def _converted(folder: Path, given: str, work: Path) -> ModelFile:
    if not (path := work / "source-F16.gguf").exists():
        repository = repository_name(given)
        name = repository.partition("/")[2] if repository else folder.resolve().name
        convert(folder, path, "F16", name, repository)
    return open_model(path)
