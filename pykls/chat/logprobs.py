"""Logprobs, in the forms of OpenAI's reference."""

from collections.abc import Sequence

from pykls.backend.vocab import Vocab
from pykls.chat.probes import Json
from pykls.sampling.logprobs import Logprob


def token_name(vocab: Vocab, token: int) -> str:
    """A part of a character is shown by its bytes."""
    piece = vocab.piece(token, special=True)
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)


def chat_logprobs(vocab: Vocab, found: Sequence[Logprob]) -> Json:
    def entry(token: int, logprob: float | None) -> Json:
        name, piece = token_name(vocab, token), vocab.piece(token)
        return {"token": name, "logprob": logprob, "bytes": list(piece)}

    content = [
        entry(each.token, each.logprob) | {"top_logprobs": [entry(*pair) for pair in each.top]}
        for each in found
    ]
    return {"content": content, "refusal": None}
