"""Text that a model writes itself, for when the user has none."""

import itertools
import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from pykls._progress import progress_bar
from pykls.chat.template import template_of
from pykls.engine import sequence as engine_sequence
from pykls.engine.engine import Engine
from pykls.engine.request import Request
from pykls.evaluation.runner import Runner, Window
from pykls.evaluation.windows import shortened
from pykls.sampling.params import SamplingParams

_MOST_SEQUENCES = 32
_MOST_CACHED_TOKENS = 8192
# Nearly the model's own distribution, so that the text is as varied as real text.
_SAMPLING = SamplingParams(temperature=1.0, top_k=128, top_p=1.0, min_p=0.0)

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
_TASKS = (
    "Write a JavaScript function that has to do with {}.",
    "Design an SQL schema for data on {}, and give two queries.",
    "Give facts on {} as JSON, and then as a Markdown table.",
    "Write a C program about {}, with comments.",
)
_SOURCE_FILES = ('"""A module about {}."""\n\nimport', "// Notes on {}\n#include")
_OTHER_LANGUAGES = (
    "Die Geschichte der Stadt beginnt im",
    "Selon les historiens, la ville a été",
    "El gobierno anunció ayer que",
    "Недавно учёные обнаружили",
    "这座城市的历史可以追溯到",
    "日本の歴史において、",
)
_NAME = re.compile(rb" [A-Z][a-z]{3,}")
_NAMED_PROMPTS = 480


def generate_windows(
    runner: Runner,
    tokens: int,
    length: int,
    seed: int,
    prompts: Sequence[list[int]] = (),
    sampling: SamplingParams = _SAMPLING,
) -> list[Window]:
    """Windows of up to `length` tokens, with at least `tokens` targets among them.

    Each continues one of the prompts, or of our own if there are none.
    """
    random = np.random.default_rng(seed)
    prompts = prompts or _prompts(runner, random)
    shuffled = (
        shortened(runner.vocab, prompts[index], length // 2)
        for index in random.permutation(len(prompts))
    )
    next_prompts = itertools.cycle(shuffled)
    windows: list[Window] = []
    running: list[engine_sequence.Sequence] = []
    written = 0
    slots = max(1, min(_MOST_SEQUENCES, _MOST_CACHED_TOKENS // length))
    with runner.context(length, slots) as context, progress_bar("Writing text", tokens) as progress:
        engine = Engine(context)  # which is several times faster than one text after another
        while running or written < tokens:
            while len(running) < slots and written + length * (len(running) - 3) < tokens > written:
                prompt, params = (
                    next(next_prompts),
                    replace(sampling, seed=int(random.integers(2**31))),
                )
                running.append(engine.add(Request(prompt, params, max_tokens=length - len(prompt))))
            engine.step()
            for each in [each for each in running if each.is_finished]:
                if each.error:
                    raise each.error
                running.remove(each)
                windows.append(Window(each.tokens.copy(), each.n_prompt, len(windows)))
                written += len(each.answer)
            so_far = written + sum(len(each.answer) for each in running)
            progress.update(min(so_far, tokens) - progress.n)
    return windows


def _prompts(runner: Runner, random: np.random.Generator) -> list[list[int]]:
    vocab = runner.vocab
    openings = [form.format(topic) for form in _OPENINGS for topic in _topics()]
    pieces = (vocab.piece(token) for token in range(runner.n_vocab))
    if names := [piece[1:].decode() for piece in pieces if _NAME.fullmatch(piece)]:
        pairs = random.choice(names, (_NAMED_PROMPTS, 2))
        openings += [form.format(*pair) for form, pair in zip(itertools.cycle(_ARTICLES), pairs)]
    prompts = [vocab.tokenize(opening.encode()) for opening in openings]
    return prompts + (chat_prompts(runner) if template_of(runner.file) else [])


def varied_prompts(runner: Runner, seed: int) -> list[list[int]]:
    """Our usual ones, with more chat and code, and a little of other languages."""
    openings = [form.format(topic) for form in _SOURCE_FILES for topic in _topics()]
    prompts = [runner.vocab.tokenize(each.encode()) for each in openings + 10 * [*_OTHER_LANGUAGES]]
    chats = chat_prompts(runner, _TASKS) if template_of(runner.file) else []
    return _prompts(runner, np.random.default_rng(seed)) + prompts + chats


def chat_prompts(runner: Runner, other_forms: Sequence[str] = ()) -> list[list[int]]:
    questions = [form.format(topic) for form in (*_QUESTIONS, *other_forms) for topic in _topics()]
    return [runner.template.prompt([{"role": "user", "content": each}]) for each in questions]


def _topics() -> list[str]:
    return [topic.strip() for topic in _TOPICS.split(",")]
