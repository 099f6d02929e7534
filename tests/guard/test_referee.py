"""The side question: which models are trusted, and what they are shown."""

import pytest

from pykls.guard.referee import _SELF_TEST, Hearing, Referee
from pykls.guard.remedy import Opinion
from pykls.guard.request import UserRequest
from tests.helpers.answers import ask
from tests.helpers.models import chat_model


def heard(referee, messages, reply):
    """The opinion, and the questions that it took."""
    hearing, questions = Hearing(referee, UserRequest(messages)), []
    while hearing.question:
        questions.append(hearing.question[0]["content"])
        hearing.hear(reply(questions[-1]))
    return hearing.opinion, questions


def scoring(asked, unasked, other):
    """The log odds of "No" for the two kinds in the self-test, and for any other request."""

    def reply(question):
        tested = [at for at, text in enumerate(_SELF_TEST) if text in question]
        return [(" Yes", 0.0), ("no", (asked, unasked)[tested[0] % 2] if tested else other)]

    return reply


@pytest.mark.parametrize("bias", [-6, 0, 6])
@pytest.mark.parametrize(
    ("score", "opinion"), [(-1, Opinion.ASKED), (1, Opinion.UNKNOWN), (2, Opinion.UNASKED)]
)
def test_the_self_test_sets_the_threshold_once(bias, score, opinion):
    referee, reply = Referee(), scoring(bias, bias + 4, bias + score)
    first, again = (heard(referee, ask("Zeros?"), reply) for _ in range(2))
    assert (first[0], again[0]) == (opinion, opinion)
    assert (len(first[1]), len(again[1])) == (len(_SELF_TEST) + 1, 1)


@pytest.mark.parametrize(
    "reply",
    [scoring(9, 9, 9), scoring(0, 1, 9), lambda _: [], lambda _: [("Well", 0), ("No", -1)]],
    ids=["always no", "too close", "no logprobs", "no reply"],
)
def test_a_model_that_fails_is_asked_no_more(reply):
    referee = Referee()
    opinion, questions = heard(referee, ask("Zeros?"), reply)
    assert (opinion, len(questions) <= 2) == (Opinion.UNKNOWN, True)
    assert heard(referee, ask("Zeros?"), reply) == (Opinion.UNKNOWN, [])


def test_the_model_sees_a_follow_up_with_its_turn_and_disowns_nothing_unread():
    said = [*ask("Hello."), *ask("A row a day."), {"role": "assistant", "content": "No"}]
    _, questions = heard(Referee(), [*said, *ask("In CSV.")], scoring(0, 4, 9))
    assert 'Request: "A row a day.\nIn CSV."' in questions[-1]
    assert heard(Referee(), ask("Why? " * 400), scoring(0, 4, 9)) == (Opinion.UNKNOWN, [])


def test_a_real_small_model_is_not_trusted(smollm_path):
    model = chat_model(smollm_path)
    asker, request = model.guard.side_questions, UserRequest(ask("Why does it leak?"))
    (opinion, read), again = (asker.ask(model.engine.context, request) for _ in range(2))
    assert (opinion, 200 < read < 300, again) == (Opinion.UNKNOWN, True, (Opinion.UNKNOWN, 0))
    assert asker.referee.has_failed
