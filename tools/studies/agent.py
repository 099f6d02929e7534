"""Tasks of two dependent tool calls, through the real openai client and LiteLLM.

    python -m tools.studies.agent --model MODEL [--verbose]

It needs the litellm package. The second call's argument is known only from the first one's result,
and the answer only from the second one's. The model decides when to call.
"""

import argparse
import importlib
import json
import os
from collections.abc import Callable
from functools import partial
from typing import Any

import pykls
from tools.bench.serving import server

_MOST_TURNS = 4
# A customer, the id of their order, and the town in which it is.
_ORDERS = [("Maria", "A-417", "Lyon"), ("Kenji", "K-902", "Porto"), ("Amara", "T-268", "Ghent")]


def _tool(name: str, description: str, argument: str) -> dict[str, Any]:
    properties = {argument: {"type": "string"}}
    parameters = {"type": "object", "properties": properties, "required": [argument]}
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


_TOOLS = [
    _tool("find_order", "Gives the id of a customer's order.", "customer"),
    _tool("track_order", "Gives the town in which an order is now.", "order_id"),
]


def _result(name: str, arguments: str) -> dict[str, str]:
    given = json.loads(arguments)
    for customer, order, town in _ORDERS:
        if (name, given) == ("find_order", {"customer": customer}):
            return {"order_id": order}
        if (name, given) == ("track_order", {"order_id": order}):
            return {"town": town}
    return {"error": "not found"}


def conversation(turn: Callable[[list[Any]], Any], customer: str) -> list[Any]:
    task = f"Find the order of the customer {customer}. Then track it, and tell me its town."
    messages: list[Any] = [{"role": "user", "content": task}]
    for _ in range(_MOST_TURNS):
        message = turn(messages).choices[0].message
        fields = {"role": True, "content": True, "tool_calls": True}
        messages.append(message.model_dump(include=fields, exclude_none=True))
        for call in message.tool_calls or ():
            result = json.dumps(_result(call.function.name, call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
        if not message.tool_calls:
            break
    return messages


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", required=True)
    parser.add_argument("--verbose", action="store_true")
    options = parser.parse_args()
    os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = "True"  # which it would otherwise download
    litellm = importlib.import_module("litellm")
    shared: dict[str, Any] = {"tools": _TOOLS, "temperature": 0, "max_tokens": 120}
    with server("pykls", "serve", pykls.resolve(options.model), "-t", 2) as client:
        whole = partial(client.chat.completions.create, model="any", **shared)
        address = {"api_base": str(client.base_url), "api_key": "unused"}
        through = partial(litellm.completion, model="openai/any", **address, **shared)

        def streamed(messages: list[Any]) -> Any:
            with client.chat.completions.stream(model="any", messages=messages, **shared) as stream:
                return stream.get_final_completion()

        ways: dict[str, Callable[[list[Any]], Any]] = {
            "openai": lambda messages: whole(messages=messages),
            "openai, streamed": streamed,
            "LiteLLM": lambda messages: through(messages=messages),
            "LiteLLM, streamed": lambda messages: litellm.stream_chunk_builder(
                list(through(messages=messages, stream=True))
            ),
        }
        for way, turn in ways.items():
            done = 0
            for customer, _, town in _ORDERS:
                messages = conversation(turn, customer)
                last = messages[-1]
                done += last["role"] == "assistant" and town in last.get("content", "")
                if options.verbose:
                    print(*messages, sep="\n")
            print(f"{way}: {done} of {len(_ORDERS)} tasks done", flush=True)


if __name__ == "__main__":
    main()
