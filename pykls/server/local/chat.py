"""/v1/chat/completions"""

from contextlib import closing

from pykls.chat.turn import ChatTurn
from pykls.server import requests
from pykls.server.dialects.openai import CHAT, CHAT_CHUNK
from pykls.server.local.generation import Generation, grammar_of, guard_for
from pykls.server.local.served import Served
from pykls.server.local.worker import Work


def chat(served: Served, request: requests.ChatRequest) -> Work:
    llm, parts = served.llm, {"messages", "tools", "functions"}
    served.check_length(len(request.model_dump_json(include=parts, exclude_defaults=True)))
    guard, grammar = guard_for(request, llm), grammar_of(served, request)
    turn = ChatTurn(request, llm.template, llm.variables, guard, grammar)
    generation = Generation(served, request, [turn.prompt], "chatcmpl", turn.grammar, turn.guard)
    generation.stop += llm.template.stop
    caps = (request.max_completion_tokens, request.max_tokens, served.max_tokens)
    cap = next((each for each in caps if each is not None), None)

    def results() -> Work:
        choices = []
        with closing(generation.pieces(cap, **turn.options)) as pieces:
            for piece in pieces:
                if piece is None:
                    yield None
                    continue
                answer = piece.sequence.answer
                for choice in turn.choices(piece.index, answer, piece.tokens, piece.finish_reason):
                    report = piece.report if choice["finish_reason"] else None
                    choice |= generation.receipt(piece) if report else {}
                    if request.stream:
                        yield generation.chunk(CHAT_CHUNK, choice, report)
                    else:
                        choices.append(choice)
        if not request.stream:
            yield generation.whole(CHAT, choices)
        elif request.stream_options.include_usage:
            yield generation.envelope(CHAT_CHUNK, []) | generation.usage()

    return results()
