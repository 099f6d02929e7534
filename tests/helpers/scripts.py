"""Scripted logits over the tiny models' vocabulary.

A script maps the answer so far, as bytes, to the logits of the tokens that may come next.
"""

import numpy as np

from pykls.engine.sequence import Sequence
from pykls.guard.referee import _SELF_TEST
from tests.helpers.tiny_models import END, N_VOCAB

INTRO = b"The valve needs a new seal, which any hardware shop will have. "
LOOP = b"Check it again. "
ESCAPE = b"Good luck!"
SERVICES = "".join(
    f"  {name}:\n    image: shop:latest\n    restart: unless-stopped\n    env_file:\n      - .env\n"
    "    depends_on:\n      db:\n        condition: service_healthy\n"
    "    networks:\n      - backend\n"
    "    logging:\n      driver: json-file\n      options:\n        max-size: 10m\n"
    f"    command: python -m shop.{name}\n"
    for name in ("web", "worker", "scheduler", "mailer", "importer")
)
# In a script, the bytes from 0x10 on stand for the tokens that a model has beyond the usual ones.
AS_BYTE = {N_VOCAB + index: 0x10 + index for index in range(8)}
AS_TOKEN = {byte: token for token, byte in AS_BYTE.items()}
_UNSEEN = range(END, N_VOCAB)


_advance = Sequence.advance


def following(script):
    """For `Sequence.advance`. The model runs, so its cache is real, but the logits are scripted."""

    def advance(sequence, real):
        written = sequence.tokens[sequence.n_prompt :].tolist()
        answer = bytes(AS_BYTE.get(token, token) for token in written if token not in _UNSEEN)
        logits = np.full_like(real, -30)
        for token, logit in script(answer).items():
            logits[AS_TOKEN.get(token, token) if logits.size > N_VOCAB else token] = logit
        _advance(sequence, logits)

    return advance


def says(text):
    return lambda answer: {text[len(answer)] if len(answer) < len(text) else END: 0}


def loops(escape=ESCAPE, intro=INTRO, loop=LOOP):
    """Greedy decoding repeats `loop` for ever. A sampler soon takes `escape`, if there is one."""

    def script(answer):
        if len(answer) < len(intro):
            return {intro[len(answer)]: 0}
        rest = answer[len(intro) :]
        while rest.startswith(loop):
            rest = rest[len(loop) :]
        if not rest:
            return {loop[0]: 0} | ({escape[0]: -0.1} if escape else {})
        return says(loop if rest[0] == loop[0] else escape)(rest)

    return script


def prose(length, seed=0):
    """Text that never repeats itself."""
    letters = np.frombuffer(b"abcdefghijklmnopqrstuvwxyz ", dtype=np.uint8)
    return np.random.default_rng(seed).choice(letters, length).tobytes()


def judging(reply):
    """A model that passes the self-test, and gives `reply` to any other side question."""

    def judge(question):
        tested = [at for at, text in enumerate(_SELF_TEST) if text in question]
        said = ("Yes", "No")[tested[0] % 2] if tested else reply
        return [(each, -0.01 if each == said else -5.0) for each in ("Yes", "No")]

    return judge
