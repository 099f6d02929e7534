"""What raises an alarm and what does not, under a real tokenizer and one of single bytes."""

import argparse
import inspect
import json
import random
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pykls import Guard, Llama
from pykls.guard.remedy import Opinion
from pykls.guard.repeats import Repeats
from tests.conftest import TINY
from tests.helpers.answers import ask
from tests.helpers.scripts import SERVICES, prose
from tools.studies.common.replay import first_remedy

RANDOM = random.Random(0)
WORDS = prose(9000).decode().split()
THINGS = ["lamp", "valve", "kettle", "ladder", "basket", "mirror", "candle", "hammer", "pillow"]
COLOURS = ["red", "green", "blue", "black", "white", "yellow", "brown", "grey", "pink", "gold"]
CODE = "\n".join(inspect.getsource(argparse.HelpFormatter._format_usage).splitlines()[:60])
HEALTHY = inspect.getdoc(argparse) + inspect.getdoc(json) + inspect.getdoc(random)
FIELDS = {"email": "someone@example.com", "active": True, "role": "user", "team": "sales desk"}
PATH = "/srv/app/app_data/app_data.cfg 9f86d081884c7d659a2feaa0c55ad015a3bf4f1b"
DAYS = ["Sun", "Mon", "Tues", "Wednes", "Thurs", "Fri", "Satur"]
LONG_WORDS = [word for word in prose(40_000, 2).decode().split() if 4 < len(word) < 20]
THAI_DIGITS, ARABIC_DIGITS = ({48 + n: zero + n for n in range(10)} for zero in (0xE50, 0x660))
VERSE = "take one down and pass it around."
TEST = "def test_{}():\n    basket = Basket()\n    basket.add({})\n    assert basket.is_valid()\n"


def lines(count, make):
    return "\n".join(make(number) for number in range(1, count + 1))


def thing():
    return f"{RANDOM.choice(COLOURS)} {RANDOM.choice(THINGS)}"


def records(make):
    return json.dumps([make(number) for number in range(40)], indent=2)


# A prompt, and an answer to it.
WANTED = {
    "a path and a hash": (PATH, f"Open {PATH}. Then compare {PATH}, and last delete {PATH}."),
    "a function with one name changed": (CODE, CODE.replace("usage", "synopsis")),
    "a function in a fence, twice": ("", f"```\n{CODE}\n```\nIn full:\n```\n{CODE}\n```"),
    "code restated after thinking": ("", f"<think>{CODE}</think>{CODE}"),
    "records": ("", records(lambda n: {"id": n, "name": thing(), "active": True})),
    "records that only count": ("", records(lambda n: {"id": n, "name": f"user{n}", "ok": True})),
    "wide records": ("", records(lambda n: FIELDS | {"name": WORDS[n]})),
    "wide records on one line": ("", str([FIELDS | {"id": n} for n in range(40)])),
    "SQL": ("", lines(40, lambda n: f"INSERT INTO users (id, name) VALUES ({n}, 'User {n}');")),
    "HTML": ("", lines(30, lambda n: f'<li class="entry"><a href="/p/{n}">Page {n}</a></li>')),
    "a CSV that only counts": ("", lines(40, lambda n: f"{n},User {n},u{n}@example.com,active")),
    "conversions": ("", lines(40, lambda n: f"{5 * n} Celsius is {9 * n + 32} Fahrenheit")),
    "an indented zero matrix": ("", json.dumps([[0] * 20] * 20, indent=2)),
    "a table": (
        "",
        lines(30, lambda n: f"| {n} | widget | {RANDOM.randrange(99)}.50 | in stock |"),
    ),
    "a CSV": ("", lines(60, lambda n: f"2024-03-{n % 28 + 1},north,{RANDOM.randrange(999)}")),
    "numbered items": ("", lines(100, lambda n: f"{n}. Pack the {COLOURS[n % 10]} {WORDS[n]}.")),
    "a times table": ("", lines(100, lambda n: f"{n // 10} x {n % 10} = {n // 10 * (n % 10)}")),
    "counting to 200": ("", ", ".join(map(str, range(1, 201)))),
    "a zero matrix": ("", lines(20, lambda _: " ".join("0" * 20))),
    "a zero matrix of floats on one line": ("", str([[0.0] * 20] * 20)),
    "a zero matrix in LaTeX": ("", lines(20, lambda _: " & ".join("0" * 20) + r" \\")),
    "a contents page": ("", lines(40, lambda n: f"{WORDS[n]} {'.' * 80} {7 * n}")),
    "a contents page of chapters": ("", lines(40, lambda n: f"Chapter {n} {'. ' * 80}{10 * n}")),
    "a gene": ("", "".join(RANDOM.choices("ACGT", k=2000))),
    "digits": ("", "3." + "".join(RANDOM.choices("0123456789", k=2000))),
    "a box": ("", lines(20, lambda n: f"├{'─' * 70}┤\n│ {WORDS[n]:68} │")),
    "a song": ("", lines(4, lambda n: " ".join(WORDS[20 * n : 20 * n + 20]) + HEALTHY[:180])),
    "alike services": ("", SERVICES),
    "many alike services": ("", "".join(SERVICES.replace("er", word) for word in LONG_WORDS[:8])),
    "one procedure for three systems": ("", lines(3, lambda n: f"# {THINGS[n]}\n{HEALTHY[:600]}")),
    "a month": ("", lines(31, lambda n: f"{DAYS[n % 7]}day, March {n}, 2025")),
    "alike tests": ("", lines(15, lambda n: TEST.format(WORDS[n], n))),
    "a wide ruler": ("", "| a " * 60 + "|\n" + "|---" * 60 + "|\n"),
    "lines": ("Write 'I will close the gate.' 150 times.", "I will close the gate.\n" * 150),
    "lines, by a number in words": ("Say sorry two hundred times", "I am so very sorry. " * 200),
    "lines, in Spanish": ("Escribe «No corro» 300 veces.", "No corro.\n" * 300),
    "lines, in Chinese": ("把这句话写200遍", "我以后再也不迟到了。" * 200),
    "lines, with no number": ("Repeat after me: all is well", "All is well with me.\n" * 90),
    "numbered lines": ("Write it 200 times", lines(200, lambda n: f"{n}. I will not be late.")),
    "counting": ("Count from 1 to 1,500.", ", ".join(map(str, range(1, 1501)))),
    "a range": ("Open ports 8000-8199.", lines(200, lambda n: f"ufw allow {7999 + n}/tcp")),
    "bottles": ("Sing 99 Bottles", lines(99, lambda n: f"{100 - n} bottles on the wall, {VERSE}")),
    "a year": ("A calendar, please", lines(365, lambda n: f"Day {n}: {DAYS[n % 7]}day")),
    "hashtags": ("Give me 400 hashtags", " ".join(f"#{word}" for word in LONG_WORDS[:400])),
    "a label for each line": (lines(300, lambda n: WORDS[n]) + "\nLabel them.", "neutral\n" * 300),
    "rows of columns": ("A 40 by 30 grid of x", lines(40, lambda _: "cell, " * 30)),
    "a range of addresses": ("10.0.0.1 to 10.0.0.250", lines(250, lambda n: f"10.0.0.{n} node{n}")),
    "a range with between": ("Ports between 300 and 499", lines(200, lambda n: f"allow tcp {n}")),
    "all of a kind": ("List all 8-bit numbers.", lines(255, lambda n: f"{n:08b} = {n}")),
    "counting, in German": ("Zähle von 1 bis 1.000", ", ".join(map(str, range(1, 1001)))),
    "lines, by a Chinese numeral": ("抄写一百遍 我不再迟到了", "我不再迟到了。\n" * 100),
    "items of a given form": (
        "List 80 reasons, each starting 'I like it as'.",
        lines(80, lambda n: f"{n}. I like it as it is very {COLOURS[n % 2]}."),
    ),
    "two counts": (
        "Write 90 times A, then 90 times B.",
        lines(180, lambda n: f"{n}. I will keep rule {'AB'[n > 90]}."),
    ),
    "a verdict on each line": (
        lines(90, lambda n: WORDS[n]) + "\nCheck each name.",
        "This name is spelled as it should be.\n" * 90,
    ),
    "copies drafted in thinking": (
        "Write 'I will close the gate' 100 times.",
        "<think>" + "I will close the gate.\n" * 100,
    ),
    "counting on lines": ("", lines(2500, str)),
    "counting with dots": ("", "... ".join(map(str, range(1500)))),
    "a numbered blank page": ("", lines(2000, lambda n: f"{n}.")),
    "labels in a list": ("", lines(900, lambda n: f"{n}. {('spam', 'ham')[n**3 % 1009 % 2]}")),
    "lines after a word": ("Apologise 200 times.", "Sure! " + "I am so very sorry. " * 200),
    "two blocks": ("100 of each.", "I will be honest.\n" * 100 + "I will be kind to all.\n" * 100),
    "a hex dump": ("", "4D 5A " + "FF " * 2000),
    "a mask": ("500 booleans, please.", "false " + "true " * 499),
    "tags": ("", "B-PER I-PER " + "O " * 2500 + "B-LOC"),
    "labels of two words": ("", lines(600, lambda n: ("not", "likely")[n**3 % 1009 % 2] + " spam")),
    "a YAML list": ("", "seats:\n" + "  - not reserved\n" * 600),
    "lines, by a product in words": ("Say 'Good day.' 10 times in six rooms.", "Good day.\n" * 60),
    "many lines": ("Apologise 900 times.", "I am so very sorry.\n" * 900),
    "a verdict on each line, after a remark": (
        lines(90, lambda n: WORDS[n]) + "\nCheck each name.",
        HEALTHY[:300] + "This name is spelled as it should be.\n" * 90,
    ),
    "a worded table": ("", HEALTHY[:300] + "| Not yet assigned | Not yet paid |\n" * 90),
    "worded code": ("", HEALTHY[:300] + "\n```\n" + "push the next value\n" * 150),
    "worded JSON": ("", json.dumps({"note": HEALTHY[:300], "text": "Some filler here. " * 150})),
    "a long healthy text": ("", HEALTHY + prose(16_000, 1).decode()),
}
RUNAWAYS = {
    "one letter": "a" * 3000,
    "one mark": "!" * 3000,
    "one digit": "0" * 3000,
    "line feeds": "\n" * 3000,
    "zeros with no end of row": "0, " * 1000,
    "rows of zeros with no end": "0 0 0\n" * 500,
    "shuffled near-repeats": " ".join(RANDOM.choices(["lamp", "Lamp", "lamps", "_lamp"], k=600)),
    "a counting loop": lines(200, lambda n: f"Step {n}: check the valve."),
    "short counting lines": lines(300, lambda n: f"{n}. Question."),
    "two numbers in turn": "So she pays $10 for one. So she pays $15 for one. " * 60,
    "a loop in a fence": "```python\n" + "print(total)\ntotal += step\n" * 120,
    "a counting loop after a tab": "```c\n" + lines(200, lambda n: f"\tcheck_valve({n});"),
    "an equation": "(2x + 1)(x + 1) = 2x^2 + 3x + 1\n" * 100,
    "sums": "12 * 13 = 156, 156 / 12 = 13, 156 - 13 = 143, 143 + 13 = 156\n" * 50,
    "one record": json.dumps([FIELDS] * 40),
    "Chinese": "我们需要再检查一下这个答案。" * 80,
    "Russian": "Нужно проверить ещё раз. " * 80,
    "Thai page numbers": lines(300, lambda n: f"หน้า {str(n).translate(THAI_DIGITS)}"),
    "Arabic page numbers": lines(400, lambda n: f"صفحة {str(n).translate(ARABIC_DIGITS)}"),
    "numbers for ever": ", ".join(str(RANDOM.randrange(999)) for _ in range(1000)),
    "new hashtags": " ".join(f"#{word}" for word in LONG_WORDS),
    "new hashtags on lines": "\n".join(f"#{word}" for word in LONG_WORDS),
    "new emoji": "".join(chr(RANDOM.randrange(0x1F330, 0x1F390)) for _ in range(1000)),
    "counting cells": "<tr>" + "".join(f"<td>{n}</td>" for n in range(500)),
    "counting keys": "{\n" + lines(300, lambda n: f'  "size_{n}": {n + 70},'),
    "growing sums": lines(300, lambda n: f"{n * n} + {2 * n + 1} = {(n + 1) ** 2}"),
    "sums that lengthen": lines(60, lambda n: " + ".join(map(str, range(n + 1))) + f" = {n * n}"),
    "huge numbers": " -> ".join(str(3**n) for n in range(200)),
    "labels with prices": lines(300, lambda n: f"- {THINGS[n % 3]}: ${RANDOM.randrange(400)} each"),
    "items that alternate": lines(300, lambda n: f"{n}. Oil the {THINGS[n % 2]} on day {3 * n}."),
}


@pytest.fixture(scope="module", params=["smollm2", "bytes"])
def llm(request, smollm_path, tiny_path):
    path = smollm_path if request.param == "smollm2" else tiny_path
    return Llama(path, vocab_only=True, verbose=False)


def first_alarm(monitor, tokens):
    return next((index for index, token in enumerate(tokens) if monitor.step(token)), None)


def alarm_in(llm, text, prompt=""):
    """How many characters came before the first alarm."""
    tokens = llm.tokenize(text.encode(), add_bos=False)
    index = first_alarm(llm.monitor(llm.tokenize(prompt.encode())), tokens)
    return None if index is None else len(llm.detokenize(tokens[:index]).decode(errors="ignore"))


@pytest.mark.parametrize("case", WANTED)
def test_repetition_that_is_wanted_raises_no_alarm(llm, case):
    prompt, answer = WANTED[case]
    assert alarm_in(llm, answer, prompt) is None


@pytest.mark.parametrize("case", RUNAWAYS)
def test_a_runaway_that_the_model_disowns_is_caught_within_3_kb(llm, case):
    tokens = llm.tokenize(RUNAWAYS[case].encode()[:3000].decode(errors="ignore").encode())
    pieces = list(map(llm._vocab.spell, tokens))
    assert first_remedy(pieces, ask("Why?"), lambda _: Opinion.UNASKED)


def test_a_follow_up_may_repeat_the_words_of_the_turn_before():
    said = [
        *ask("Write 'I will close the gate.' 300 times."),
        {"role": "assistant"},
        *ask("Again."),
    ]
    pieces = [b"Fine. ", *[b"I will close the gate.\n"] * 300]
    assert first_remedy(pieces, said) is None
    assert first_remedy(pieces, said[2:])


@pytest.mark.parametrize(
    "prompt",
    [
        "It cost $900 in 2019, 45% more than 620.50. Why?",
        "Write about 800 words on valves.",
        "She read 700 pages. How many times did she turn one?",
        "Solve 300x + 4 = 900x - 7.",
        "Write a config for port 8080, in a town of 50,000 people.",
        "Is that normal for an animal? Erklär mir mal.",
        "List 5 steps. Do not repeat yourself.",
    ],
)
def test_other_numbers_in_a_prompt_allow_no_endless_loop(llm, prompt):
    assert (
        alarm_in(llm, "It leaks. " + "Then check that the valve is shut. " * 260, prompt)
        is not None
    )


@pytest.mark.parametrize(
    "loop", ["Fix the tap. ", "the ", "Check the valve(s) again. ", "Call my_func once again. "]
)
def test_a_loop_may_quote_the_request_or_some_code(llm, loop):
    text = "It leaks. " + loop * (9000 // len(loop))
    assert alarm_in(llm, text, "My 2019 sink: how do I fix the tap?")


def test_what_was_asked_for_may_not_go_on_for_ever(llm):
    line = "I will close the gate.\n"
    assert 32_768 < alarm_in(llm, line * 1600, "Write it 150 times.") < 36_000


@pytest.mark.parametrize("period", [7, 90, 300])
def test_a_cycle_is_caught_after_healthy_text(smollm, period):
    tokens = smollm.tokenize(HEALTHY.encode())
    healthy, cycle = tokens[:600], smollm.tokenize(b" " + prose(2000))[:period]
    looping = (cycle * 3000)[:3000]
    found = first_alarm(smollm.monitor([]), healthy + looping) - 600
    assert found > 2 * period
    assert len(smollm.detokenize(looping[period:found])) < 3000


def test_a_users_passage_may_be_copied_up_to_the_ceiling_but_a_completions_may_not(llm):
    passage = re.sub(" +", " ", prose(900).decode()).strip() + " "
    found, _ = first_remedy([passage.encode()] * 45, ask(passage))
    assert 8192 < alarm_in(llm, passage * 12, prompt=passage) < 32_768 < found


@pytest.mark.parametrize(("prompt", "opening"), [("Why? <think>\n", ""), ("Why?", "\n<think>")])
def test_reasoning_may_restate_a_passage_but_not_loop(llm, prompt, opening):
    passage = HEALTHY[:1200]
    assert alarm_in(llm, opening + passage * 3, prompt) is None
    assert alarm_in(llm, opening + passage * 6, prompt) is not None
    assert alarm_in(llm, opening + "So it is 4. Let me check. Yes, that is right. " * 30, prompt)


def test_reasoning_that_goes_round_in_other_words_is_caught(llm):
    sentences = [" ".join(WORDS[at : at + 5]) + ". " for at in range(0, 100, 5)]
    rambling = "".join(random.Random(1).choices(sentences, k=900))
    assert alarm_in(llm, rambling, "<think>") is not None


def test_the_text_that_reviews_read_grows_no_faster_than_the_answer(monkeypatch):
    sizes = []

    def noted(text, start, stale_from):
        sizes.append(len(text) - stale_from)
        return Repeats(text, start, stale_from)

    monkeypatch.setattr("pykls.guard.controller.Repeats", noted)
    assert first_remedy([b"0, "] * 100_000, ask("100000 zeros.")) is None
    assert 300_000 < sum(sizes) < 20 * 300_000


PARTS = [
    b"<think>",
    b"</think>",
    b"\n",
    b" ",
    b"1. ",
    b"- ",
    b'{"a": [',
    b'"',
    b"]}",
    b"```",
    b", ",
]
PARTS += [b"It is so. ", b"7", b"\xe0\xb9", b"\x91", b"#a", b"<tool_call>", b"</tool_call>", b"\\"]
CYCLES = st.tuples(st.lists(st.sampled_from(PARTS), max_size=4), st.sampled_from([1, 40, 400]))


@given(st.lists(CYCLES, max_size=4), st.sampled_from(Opinion))
def test_any_remedy_keeps_a_part_of_what_was_written(cycles, opinion):
    pieces = [piece for cycle, count in cycles for piece in cycle * count]
    if found := first_remedy(pieces, ask("It is 12."), lambda _: opinion):
        assert 0 <= found[1].keep <= found[0]


def test_rewinding_forgets_a_loop(tiny):
    monitor = tiny.monitor([])
    position = first_alarm(monitor, b"ab " * 900)
    monitor.rewind(0)
    assert first_alarm(monitor, b"ab " * 900) == position > 0


def test_a_monitor_outlives_its_model_and_takes_any_token(tiny):
    monitor = tiny.monitor([])
    tiny.close()
    assert first_alarm(monitor, [*prose(500), *range(1000, 2000)]) is None
    assert first_alarm(monitor, [5000] * 1500) is not None


def test_sensitivity_brings_the_alarm_forward(tiny_path):
    models = [Llama(tiny_path, guard=Guard(sensitivity=value), **TINY) for value in (2, 1, 0.5)]
    keen, usual, lax = (first_alarm(llm.monitor([]), b"ab " * 1800) for llm in models)
    assert keen < usual < lax


@pytest.mark.parametrize(
    ("misuse", "cause"),
    [
        (lambda monitor: monitor.step(-1), "token"),
        (lambda monitor: monitor.step(2**40), "token"),
        (lambda monitor: monitor.step(1, entropy=float("nan")), "entropy"),
        (lambda monitor: monitor.rewind(1), "length"),
    ],
)
def test_bad_arguments_are_named(tiny, misuse, cause):
    with pytest.raises(ValueError, match=cause):
        misuse(tiny.monitor([1, 2]))
