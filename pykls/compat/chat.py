"""Chat completions whose reasoning, calls and schemas are the server's."""

import time
import uuid
from collections.abc import Iterator, Mapping
from typing import Any

from pykls.backend.grammar_host import GrammarSource
from pykls.chat.fields import ChatFields
from pykls.chat.json_schema import schema_grammar
from pykls.chat.template import ChatTemplate
from pykls.chat.turn import ChatTurn
from pykls.compat.completion import Arguments
from pykls.engine.guard_config import GuardConfig
from pykls.engine.sequence import Sequence


def new_turn(
    arguments: Arguments, template: ChatTemplate, variables: Mapping[str, Any], guard: GuardConfig
) -> ChatTurn:
    """From the arguments of `create_chat_completion`."""
    request, given = ChatFields.model_validate(arguments), arguments["grammar"]
    grammar = None if given is None else GrammarSource(given._grammar, given._root)
    if request.response_format and (schema := request.response_format.wanted) is not None:
        grammar = schema_grammar(template.vocab.grammars, schema)
    turn = ChatTurn(request, template, variables, guard, grammar)
    if given is not None and turn.grammar and turn.grammar.is_schema:
        raise ValueError("grammar cannot go with response_format, or with a call that must be made")
    return turn


class ChatResponses:
    def __init__(self, turn: ChatTurn, sequence: Sequence, model: str) -> None:
        self._turn, self._sequence = turn, sequence
        self._head = {"id": f"chatcmpl-{uuid.uuid4()}", "created": int(time.time()), "model": model}

    def chunks(self, text: str, tokens: slice, reason: str | None = None) -> Iterator[Any]:
        for choice in self._turn.choices(0, self._sequence.answer, tokens, reason):
            yield self._head | {"object": "chat.completion.chunk", "choices": [choice]}

    def whole(self, reason: str) -> Any:
        answer, read = self._sequence.answer, self._sequence.n_prompt
        usage = {
            "prompt_tokens": read,
            "completion_tokens": answer.n_tokens,
            "total_tokens": read + answer.n_tokens,
            "completion_tokens_details": {"reasoning_tokens": answer.reasoning_tokens},
        }
        choices = list(self._turn.choices(0, answer, slice(answer.n_tokens), reason))
        return self._head | {"object": "chat.completion", "choices": choices, "usage": usage}
