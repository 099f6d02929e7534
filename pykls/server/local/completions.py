"""/v1/completions"""

from collections.abc import Iterator
from functools import partial
from typing import Any

from pykls.chat.logprobs import token_name
from pykls.sampling.logprobs import Logprob, completion_logprobs
from pykls.server import requests
from pykls.server.dialects.framing import Json
from pykls.server.dialects.openai import TEXT, text_choice
from pykls.server.errors import ApiError
from pykls.server.local.generation import Generation, Piece, grammar_of, guard_for
from pykls.server.local.served import Served
from pykls.server.local.worker import Work

_MAX_TOKENS = 16  # OpenAI's default
MAX_ECHOED = 2**23  # tokens in all choices, times their logprobs


class TextCompletion:
    def __init__(self, served: Served, body: Any) -> None:
        request = served.parsed(requests.CompletionRequest, body)
        if request.suffix:
            raise ApiError(
                400, "suffix is not supported; put the model's infill tokens in the prompt"
            )
        prompts = [served.tokens_of("prompt", each, special=True) for each in request.prompt]
        echoed = request.echo * sum(map(len, prompts)) * request.n * ((request.logprobs or 0) + 1)
        if len(prompts) * request.n > requests.MAX_INPUTS or echoed > MAX_ECHOED:
            limits = f"{requests.MAX_INPUTS:,} choices, and echo {MAX_ECHOED:,} tokens and logprobs"
            raise ApiError(400, f"a request may have {limits}; send fewer prompts at a time")
        self._served, self._request, self._vocab = served, request, served.llm.vocab
        grammar, guard = grammar_of(served, request), guard_for(request, served.llm)
        self._generation = Generation(served, request, prompts, "cmpl", grammar, guard)
        self.n_prompt = sum(map(len, prompts))
        self._offsets: dict[int, int] = {}  # where the text of each choice has got to

    def results(self) -> Work:
        request, usual = self._request, self._served.max_tokens or _MAX_TOKENS
        return self._generation.results(
            TEXT,
            self._choices,
            usual if request.max_tokens is None else request.max_tokens,
            logprobs=request.logprobs,
            prompt_logprobs=request.echo and request.logprobs is not None,
        )

    def _choices(self, piece: Piece) -> Iterator[Json]:
        request, vocab, sequence = self._request, self._vocab, piece.sequence
        text, found = piece.text, sequence.answer.logprobs[piece.tokens]
        if request.echo and piece.report and sequence.answer.at_eos:
            # lm-evaluation-harness drops the last entry unseen, as that of the one new token.
            found = found + sequence.answer.logprobs[-1:]
        spelled = [vocab.piece(each.token) for each in found]
        if (offset := self._offsets.get(piece.index)) is None:
            given, tokens = request.prompt[piece.index // request.n], sequence.request.prompt
            # A start token that we added is no part of the caller's text.
            start = isinstance(given, str) and vocab.adds_bos
            if not isinstance(given, str):
                given = vocab.detokenize(given, special=True).decode(errors="ignore")
            offset = 0 if request.echo else len(given)
            if request.echo:
                text = given + text
                first = [Logprob(token, None, []) for token in tokens[start : start + 1]]
                found = first + sequence.prompt_logprobs[start:] + found
                echoed = [vocab.piece(token, special=True) for token in tokens[start:]]
                if echoed and not given.startswith(
                    " " * (len(echoed[0]) - len(echoed[0].lstrip(b" ")))
                ):
                    echoed[0] = echoed[0][1:]  # SentencePiece's own space
                spelled = echoed + spelled
        self._offsets[piece.index] = offset + len(text)
        logprobs = None
        if request.logprobs is not None and (found or not request.stream):
            logprobs = completion_logprobs(found, spelled, offset, partial(token_name, vocab))
        yield text_choice(piece.index, text, logprobs=logprobs, finish_reason=piece.finish_reason)
