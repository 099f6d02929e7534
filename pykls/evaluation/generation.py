"""Text that a model writes itself, for when the user has none."""

import itertools
import re
from collections.abc import Sequence
from contextlib import closing
from typing import Any

import llama_cpp
import numpy as np

from pykls._progress import progress_bar
from pykls.backend.binding import is_exact
from pykls.compat.llama import chat_prompt
from pykls.evaluation.runner import BATCH_TOKENS, Context, Runner, Window
from pykls.evaluation.windows import shortened
from pykls.sampling.chain import Chain
from pykls.sampling.params import SamplingParams

_MOST_SEQUENCES = 32
_MOST_CACHED_TOKENS = 8192
# Nearly the model's own distribution, so that the text is as varied as real text.
_PICKING = SamplingParams(temp=1.0, top_k=128, top_p=1.0, min_p=0.0)

_TOPICS = """
    volcanoes, the Roman Empire, a jazz pianist, chess, the immune system, an island, inflation,
    a naval battle, sorting algorithms, baking bread, a film director, football, the Moon, bees,
    an old cathedral, contract law, a railway line, prime numbers, a rock album, hurricanes,
    a medieval queen, electric cars, a video game, poetry, an election, databases, a mountain range,
    sleep, a novelist, ancient China, a television series, batteries, a university, gardening,
    a civil war, probability, a painter, rivers, the printing press, a job interview
"""
_QUESTIONS = (
    "Tell me about {}.",
    "Write a short story that involves {}.",
    "What do people get wrong about {}? Give a numbered list.",
    "Write a Python program that has to do with {}, and explain it.",
    "Make up a maths problem about {}, then solve it step by step.",
    "Write an email to a friend about {}.",
)
_OPENINGS = (
    "An encyclopedia article on {}.\n\n",
    "The history of {} began in",
    "In 1987, a report on {} was published by",
    "News: {}\n\nOn Tuesday,",
    "I have been reading about {} lately, and",
    "Critics and historians have described {} as",
)
# Text about things that a model knows nothing of is where it is least sure, and errs most.
_ARTICLES = (
    "{} {} (born",
    "{} {} was a",
    "The Battle of {} {} was fought",
    "{} {} is a 2004",
    "{} is a town in the {} district of",
    "Reception\n\n{} {} received",
    "Early life\n\nIn 1912, {} {} moved to",
    "Career\n\nAfter the season, {} {} joined",
    "{} {} is a species of",
    "History\n\nThe {} {} Company was",
)
_NAME = re.compile(rb" [A-Z][a-z]{3,}")
_NAMED_PROMPTS = 480


def generate_windows(
    runner: Runner,
    tokens: int,
    length: int,
    seed: int,
    prompts: Sequence[list[int]] = (),
    picking: SamplingParams = _PICKING,
) -> list[Window]:
    """Windows of up to `length` tokens, with at least `tokens` targets among them.

    Each continues one of the prompts, or of our own if there are none.
    """
    random = np.random.default_rng(seed)
    prompts = prompts or _prompts(runner, random)
    shuffled = (
        shortened(runner.llm, prompts[index], length // 2)
        for index in random.permutation(len(prompts))
    )
    next_prompts = itertools.cycle(shuffled)
    windows: list[Window] = []
    written = 0
    sequences = max(1, min(_MOST_SEQUENCES, _MOST_CACHED_TOKENS // length))
    with (
        closing(Context(runner, length, sequences)) as context,
        progress_bar("Writing text", tokens) as progress,
    ):
        while written < tokens:
            count = min(sequences, max(4, (tokens - written) // length + 1))
            starts = list(itertools.islice(next_prompts, count))
            exact = is_exact(runner.llm)
            chain = Chain(runner.n_vocab, picking, int(random.integers(2**31)), exact=exact)
            texts = _continue_all(runner, context, chain, starts, length, progress)
            for start, text in zip(starts, texts, strict=True):
                windows.append(Window(np.array(text, dtype=np.intc), len(start), len(windows)))
                written += len(text) - len(start)
    return windows


def _prompts(runner: Runner, random: np.random.Generator) -> list[list[int]]:
    llm = runner.llm
    openings = [form.format(topic) for form in _OPENINGS for topic in _topics()]
    pieces = (llm.detokenize([token]) for token in range(runner.n_vocab))
    if names := [piece[1:].decode() for piece in pieces if _NAME.fullmatch(piece)]:
        pairs = random.choice(names, (_NAMED_PROMPTS, 2))
        openings += [form.format(*pair) for form, pair in zip(itertools.cycle(_ARTICLES), pairs)]
    prompts = [llm.tokenize(opening.encode()) for opening in openings]
    return prompts + (chat_prompts(runner) if "tokenizer.chat_template" in llm.metadata else [])


def chat_prompts(runner: Runner) -> list[list[int]]:
    questions = [form.format(topic) for form in _QUESTIONS for topic in _topics()]
    return [chat_prompt(runner.llm, [{"role": "user", "content": each}]) for each in questions]


def _topics() -> list[str]:
    return [topic.strip() for topic in _TOPICS.split(",")]


def _continue_all(
    runner: Runner,
    context: Context,
    chain: Chain,
    starts: list[list[int]],
    length: int,
    progress: Any,
) -> list[list[int]]:
    """Decode the sequences side by side, which is several times faster than one after another."""
    vocab: Any = llama_cpp.llama_model_get_vocab(runner.llm.model)
    texts = [list(start) for start in starts]
    context.clear()
    known = [
        (token, position, sequence, False)
        for sequence, text in enumerate(texts)
        for position, token in enumerate(text[:-1])
    ]
    for offset in range(0, len(known), BATCH_TOKENS):
        context.decode(known[offset : offset + BATCH_TOKENS])

    running = list(range(len(texts)))
    while running:
        rows = context.decode([(texts[s][-1], len(texts[s]) - 1, s, True) for s in running])
        for sequence, logits in zip(running, rows, strict=True):
            texts[sequence].append(chain.sample(logits, np.empty(0, dtype=np.intc)))
        progress.update(min(len(running), progress.total - progress.n))
        running = [
            sequence
            for sequence in running
            if len(texts[sequence]) < length
            and not llama_cpp.llama_vocab_is_eog(vocab, texts[sequence][-1])
        ]
    return texts
