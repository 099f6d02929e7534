"""The guard's baselines and thresholds, from healthy traces."""

import itertools
import math
import re
from array import array
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass

import numpy as np

from pykls._native import Handle
from pykls._progress import progress_bar
from pykls.backend.limits import trained_context
from pykls.chat.reasoning import delimiters_of, shows_reasoning
from pykls.chat.template import template_of
from pykls.evaluation.documents import Document
from pykls.evaluation.generation import chat_prompts, generate_windows
from pykls.evaluation.runner import Runner, RuntimeOptions
from pykls.gguf.shards import ModelFile
from pykls.gguf.thresholds import Thresholds
from pykls.guard.cusum import Channels, Cusum, CusumChannel
from pykls.guard.reasoning import Delimiters, ReasoningState
from pykls.sampling.params import SamplingParams

MOST_BYTES = 16 * 2**20

_PERCENTILE = 90
# At zero, a statistic would never fall.
_BASELINES = (0.05, 0.98)
# However tame the traces, a threshold keeps this share of its default patience.
_LEAST_PATIENCE = 0.5
_LIKE_A_TOKEN = re.compile(rb"\s?\w{1,12}|.", re.DOTALL)
# As people chat. A hotter model repeats itself less, which would set the thresholds too low.
_SAMPLING = SamplingParams(temperature=0.6, top_k=40, top_p=0.95, min_p=0.05)
_ANSWER_TOKENS = 768
_REASONING_FACTOR = 8
_SEED = 0


@dataclass(frozen=True)
class Trace:
    prompt: bytes
    text: bytes


def given_traces(model: ModelFile, documents: Sequence[Document]) -> list[Trace]:
    """A random choice of them, if they are many."""
    traces, room = [], MOST_BYTES
    for index in np.random.default_rng(_SEED).permutation(len(documents)):
        document = documents[index]
        prompt = "\n".join(content for _, content in document.prompt).encode()
        text = document.text.encode()
        # A block that is closed but never opened was opened by the template.
        for each in delimiters_of(template_of(model)):
            if each.closing in text and each.opening not in text:
                prompt += each.opening
        if (room := room - len(prompt) - len(text)) < 0:
            break
        traces.append(Trace(prompt, text))
    return traces


def generated_traces(model: ModelFile, tokens: int, machine: RuntimeOptions) -> list[Trace]:
    """The answers that the model ends by itself."""
    factor = _REASONING_FACTOR if shows_reasoning(template_of(model)) else 1
    length = min(factor * _ANSWER_TOKENS, trained_context(model))
    with closing(Runner(model, machine)) as runner:
        if not template_of(model):
            raise ValueError(f"{model.path} has no chat template; give healthy text with --text")
        prompts = chat_prompts(runner)
        windows = generate_windows(runner, factor * tokens, length, _SEED, prompts, _SAMPLING)
        vocab = runner.vocab
        return [
            Trace(*(vocab.spell_all(part.tolist()) for part in np.split(each.tokens, [each.first])))
            for each in windows
            if vocab.is_eog(int(each.tokens[-1]))
        ]


def fit_thresholds(model: ModelFile, traces: Sequence[Trace], rate: float) -> Thresholds:
    """A further trace like these raises an alarm with a chance of at most about `rate`."""
    fewest, delimiters = math.ceil(1 / rate - 1e-9) - 1, delimiters_of(template_of(model))
    scores, counts = (array("f"), array("f")), [0, 0]
    for findings in _read_all(traces, Channels(), delimiters, "Finding baselines"):
        for is_reasoning, group in itertools.groupby(findings, lambda pair: pair[0]):
            counts[is_reasoning] += 1
            scores[is_reasoning].extend(score for _, each in group for score in each.scores)
    if max(counts) < fewest:
        raise ValueError(
            f"too few healthy traces: a false-alarm rate of {rate:g} needs {fewest}, and there are "
            f"{max(counts)}; give more with --text, or let the model write more with --tokens"
        )
    fitted = [count >= fewest for count in counts]
    defaults = (Channels().plain, Channels().reasoning)
    kinds = [
        _with_baselines(channels, np.array(each)) if is_fitted else channels
        for channels, each, is_fitted in zip(defaults, scores, fitted, strict=True)
    ]

    peaks = sorted(
        max((each.suspicion for kind, each in findings if fitted[kind]), default=0.0)
        for findings in _read_all(traces, Channels(*kinds), delimiters, "Finding thresholds")
    )
    rank = math.ceil((len(peaks) + 1) * (1 - rate) - 1e-9)
    factor = max(1.001 * peaks[min(rank, len(peaks)) - 1], _LEAST_PATIENCE)
    plain, reasoning = (
        tuple((each.baseline, factor * each.threshold) for each in channels) if is_fitted else None
        for channels, is_fitted in zip(kinds, fitted, strict=True)
    )
    alarms = sum(peak >= factor for peak in peaks)
    return Thresholds(
        plain, reasoning, {"traces": len(traces), "false_alarm_rate": rate, "alarms": alarms}
    )


def _with_baselines(
    channels: tuple[CusumChannel, ...], scores: np.ndarray
) -> tuple[CusumChannel, ...]:
    baselines = np.clip(
        np.percentile(scores.reshape(-1, len(channels)), _PERCENTILE, 0), *_BASELINES
    )
    pairs = zip(channels, baselines.tolist(), strict=True)
    return tuple(channel.with_limits(baseline, channel.patience) for channel, baseline in pairs)


def _read_all(
    traces: Sequence[Trace], channels: Channels, delimiters: Sequence[Delimiters], label: str
) -> Iterator[Iterator[tuple[bool, Handle]]]:
    def read(trace: Trace) -> Iterator[tuple[bool, Handle]]:
        cusum, block = Cusum(channels), ReasoningState(delimiters, trace.prompt)
        for found in _LIKE_A_TOKEN.finditer(trace.text):
            is_reasoning = block.is_open
            block.append(found[0])
            finding = cusum.step(found[0], is_reasoning)
            # A block's delimiters are neither kind of text.
            if is_reasoning or not block.is_under_way:
                yield is_reasoning, finding

    with progress_bar(label, len(traces), "traces") as progress:
        for trace in traces:
            yield read(trace)
            progress.update()
