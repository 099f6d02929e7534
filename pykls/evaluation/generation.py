"""Text that a model writes itself, for when the user has none."""

import itertools
import re
import unicodedata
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
# Languages in other scripts start from the model's own tokens.
_OTHER_LANGUAGES = (
    "Die Geschichte von {} beginnt im",
    "Selon les historiens, {} a été",
    "El gobierno de {} anunció ayer que",
    "La storia di {} comincia nel",
    "Segundo a imprensa, {} não",
)
_WORD = re.compile(rb" [a-z]{6,}")
_SEEDED_TOPICS, _SCRIPT_PROMPTS, _SEED_TOKENS = 60, 200, 4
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
    # One cache takes any batch in one pass, but stock kernels then attend to all of its cells.
    opened = runner.context(length, slots, kv_unified=runner.is_exact)
    with opened as context, progress_bar("Writing text", tokens) as progress:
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


def _prompts(
    runner: Runner, random: np.random.Generator, topics: Sequence[str] = ()
) -> list[list[int]]:
    openings = _filled(_OPENINGS, topics or _topics())
    if names := _words(runner, _NAME):
        pairs = random.choice(names, (_NAMED_PROMPTS, 2))
        openings += [form.format(*pair) for form, pair in zip(itertools.cycle(_ARTICLES), pairs)]
    prompts = [runner.vocab.tokenize(opening.encode()) for opening in openings]
    return prompts + (chat_prompts(runner, topics) if template_of(runner.file) else [])


def varied_prompts(runner: Runner, seed: int) -> list[list[int]]:
    """Our usual ones, with more chat and code, and topics and scripts from the vocabulary."""
    random, topics = np.random.default_rng(seed), _topics()
    if words := _words(runner, _WORD):
        topics += [" and ".join(pair) for pair in random.choice(words, (_SEEDED_TOPICS, 2))]
    names = random.choice(_words(runner, _NAME) or topics, len(topics) // 5).tolist()
    openings = _filled(_SOURCE_FILES, topics) + _filled(_OTHER_LANGUAGES, names)
    prompts = [runner.vocab.tokenize(each.encode()) for each in openings]
    prompts += chat_prompts(runner, topics, _TASKS) if template_of(runner.file) else []
    return _prompts(runner, random, topics) + prompts + _script_prompts(runner, random)


def _script_prompts(runner: Runner, random: np.random.Generator) -> list[list[int]]:
    """A vocabulary has more tokens of a script, the more of it the model has read."""
    by_script: dict[str, list[str]] = {}
    for token in range(runner.n_vocab):
        text = runner.vocab.piece(token).decode(errors="replace")
        if text.strip().isalpha() and text[-1] > "\u036f":
            by_script.setdefault(unicodedata.name(text[-1], "").partition(" ")[0], []).append(text)
    shares = {
        name: len(each) ** 0.5 for name, each in by_script.items() if len(each) >= _SEED_TOKENS
    }
    return [
        runner.vocab.tokenize("".join(random.choice(by_script[name], _SEED_TOKENS)).encode())
        for name, share in shares.items()
        for _ in range(round(_SCRIPT_PROMPTS * share / sum(shares.values())))
    ]


def chat_prompts(
    runner: Runner, topics: Sequence[str] = (), forms: Sequence[str] = ()
) -> list[list[int]]:
    questions = _filled(forms or _QUESTIONS, topics or _topics())
    return [runner.template.prompt([{"role": "user", "content": each}]) for each in questions]


def _filled(forms: Sequence[str], topics: Sequence[str]) -> list[str]:
    return [form.format(topic) for form in forms for topic in topics]


def _words(runner: Runner, pattern: re.Pattern[bytes]) -> list[str]:
    pieces = (runner.vocab.piece(token) for token in range(runner.n_vocab))
    return [piece[1:].decode() for piece in pieces if pattern.fullmatch(piece)]


def _topics() -> list[str]:
    return [topic.strip() for topic in _TOPICS.split(",")]
