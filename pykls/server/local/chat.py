"""/v1/chat/completions"""

from collections.abc import Iterator
from typing import Any

from pykls.chat.turn import ChatTurn
from pykls.server import requests
from pykls.server.dialects.framing import Json
from pykls.server.dialects.openai import CHAT, CHAT_CHUNK
from pykls.server.local.generation import Generation, Piece, grammar_of, guard_for
from pykls.server.local.served import Served
from pykls.server.local.worker import Work


class ChatCompletion:
    def __init__(self, served: Served, body: Any) -> None:
        request = served.parsed(requests.ChatRequest, body)
        llm, parts = served.llm, {"messages", "tools", "functions"}
        self._served, self._request = served, request
        served.check_length(len(request.model_dump_json(include=parts, exclude_defaults=True)))
        guard, grammar = guard_for(request, llm), grammar_of(served, request)
        self.turn = ChatTurn(request, llm.template, llm.variables, guard, grammar)
        self.n_prompt = len(self.turn.prompt)

    def results(self) -> Work:
        served, request, turn = self._served, self._request, self.turn
        generation = Generation(
            served, request, [turn.prompt], "chatcmpl", turn.grammar, turn.guard
        )
        generation.stop += served.llm.template.stop
        caps = (request.max_completion_tokens, request.max_tokens, served.max_tokens)
        cap = next((each for each in caps if each is not None), None)
        kind = CHAT_CHUNK if request.stream else CHAT
        return generation.results(kind, self._choices, cap, **turn.options)

    def _choices(self, piece: Piece) -> Iterator[Json]:
        answer = piece.sequence.answer
        return self.turn.choices(piece.index, answer, piece.tokens, piece.finish_reason)
