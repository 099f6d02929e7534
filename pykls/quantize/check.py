"""Measures quantized files against their source, through llama.cpp, on held-out text."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass

from pykls.evaluation.intervals import Bootstrap, Estimate
from pykls.evaluation.recording import Recording, new_recording
from pykls.evaluation.reference import record
from pykls.evaluation.runner import Runner, RuntimeOptions, Window, count_targets
from pykls.evaluation.scores import Scores, Values, score
from pykls.gguf.shards import ModelFile


@dataclass(frozen=True)
class KlReport:
    """On the file that is handed over. "Plain" is importance-weighted rounding."""

    kl: Estimate
    top1_agreement: Estimate
    plain_kl: Estimate
    kl_ratio: Estimate  # over the plain file's, paired


class HeldOutEval:
    def __init__(
        self, windows: Sequence[Window], recording: Recording, machine: RuntimeOptions
    ) -> None:
        self._windows, self._recording, self._machine = windows, recording, machine

    def scores(self, model: ModelFile) -> Scores:
        self._recording.rewind()
        with closing(Runner(model, self._machine)) as runner:
            return score(runner, self._windows, [], self._recording)[0]


@contextmanager
def new_judge(source: ModelFile, windows: Sequence[Window], threads: int) -> Iterator[HeldOutEval]:
    machine = RuntimeOptions(threads)
    with (
        closing(Runner(source, machine)) as runner,
        new_recording(count_targets(windows), runner.n_vocab) as recording,
    ):
        record(runner, windows, recording)
        runner.close()
        yield HeldOutEval(windows, recording, machine)


def kl_of(scores: Scores) -> Values:
    assert scores.kl is not None
    return scores.kl


def closeness(chosen: Scores, plain: Scores) -> KlReport:
    assert chosen.agrees is not None
    bootstrap = Bootstrap(chosen.documents)
    ours, theirs = kl_of(chosen), kl_of(plain)
    ratio = Estimate(1, 1, 1) if chosen is plain else bootstrap.ratio(ours, theirs)
    return KlReport(
        bootstrap.mean(ours), bootstrap.mean(chosen.agrees), bootstrap.mean(theirs), ratio
    )
