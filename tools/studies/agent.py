"""Tasks of two dependent tool calls, through the real openai client and LiteLLM.

    python -m tools.studies.agent --model MODEL [--ways N] [--verbose]

The last two ways need the litellm package. The second call's argument is known only from the first
one's result, and the answer only from the second one's. The model decides when to call.
"""

import argparse
import importlib
import json
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

from openai.lib.streaming.chat import ChatCompletionStreamState

import pykls
from tools.bench.serving import server

_MOST_TURNS = 4


@dataclass(frozen=True)
class Task:
    """The first function maps the first of the values to the second, and the other on."""

    request: str
    functions: tuple[tuple[str, str], tuple[str, str]]  # their names and descriptions
    keys: tuple[str, str, str]
    values: tuple[str, str, str]

    @property
    def tools(self) -> list[Any]:
        def tool(name: str, description: str, key: str) -> dict[str, Any]:
            schema = {"type": "object", "properties": {key: {"type": "string"}}, "required": [key]}
            function = {"name": name, "description": description, "parameters": schema}
            return {"type": "function", "function": function}

        return [tool(*self.functions[step], self.keys[step]) for step in range(2)]

    def result(self, name: str, arguments: str) -> str:
        for step, (known, _) in enumerate(self.functions):
            if (name, json.loads(arguments)) == (known, {self.keys[step]: self.values[step]}):
                return json.dumps({self.keys[step + 1]: self.values[step + 1]})
        return json.dumps({"error": "not found"})


# The wording of our instructions was chosen on the first, and on none of the others.
_TASKS = [
    Task(
        "Find the order of the customer Maria. Then track it, and tell me its town.",
        (
            ("find_order", "Gives the id of a customer's order."),
            ("track_order", "Gives the town in which an order is now."),
        ),
        ("customer", "order_id", "town"),
        ("Maria", "A-417", "Lyon"),
    ),
    Task(
        "Look up the ISBN of the book Dune. Then find its shelf, and tell me which it is.",
        (("get_isbn", "Gives a book's ISBN."), ("get_shelf", "Gives the shelf for an ISBN.")),
        ("title", "isbn", "shelf"),
        ("Dune", "978-0441", "F12"),
    ),
    Task(
        "Get the city where Priya lives. Then get the weather there, and tell me what it is.",
        (("get_city", "Gives a person's city."), ("get_weather", "Gives a city's weather.")),
        ("person", "city", "weather"),
        ("Priya", "Tartu", "hail"),
    ),
    Task(
        "Find out who owns the server atlas. Then get their phone number, and give it to me.",
        (("get_owner", "Gives a server's owner."), ("get_phone", "Gives a person's number.")),
        ("server", "person", "phone"),
        ("atlas", "Noor", "555-0182"),
    ),
    Task(
        "Find the flight that Tomas is booked on. Then tell me its gate.",
        (("find_flight", "Gives a passenger's flight."), ("get_gate", "Gives a flight's gate.")),
        ("passenger", "flight", "gate"),
        ("Tomas", "LH-882", "B37"),
    ),
    Task(
        "Which warehouse has the part gasket? Then tell me who manages that warehouse.",
        (
            ("find_part", "Gives the warehouse that has a part."),
            ("get_manager", "Gives a warehouse's manager."),
        ),
        ("part", "warehouse", "manager"),
        ("gasket", "W-9", "Ingrid"),
    ),
    Task(
        "What is the status of the latest ticket of the user kofi?",
        (
            ("latest_ticket", "Gives the id of a user's latest ticket."),
            ("get_status", "Gives a ticket's status."),
        ),
        ("user", "ticket_id", "status"),
        ("kofi", "T-5531", "escalated"),
    ),
    Task(
        "In which room is the course Botany taught? You need its code first.",
        (("get_code", "Gives a course's code."), ("get_room", "Gives the room for a course code.")),
        ("course", "code", "room"),
        ("Botany", "BIO-214", "K-08"),
    ),
    Task(
        "What is the balance of Elena's account?",
        (
            ("find_account", "Gives a customer's account number."),
            ("get_balance", "Gives the balance of an account."),
        ),
        ("customer", "account", "balance"),
        ("Elena", "77-1093", "412.60"),
    ),
    Task(
        "Who wrote the last commit of the repository orbit?",
        (
            ("last_commit", "Gives the hash of a repository's last commit."),
            ("get_author", "Gives the author of a commit."),
        ),
        ("repository", "hash", "author"),
        ("orbit", "9f2c1ab", "Yusuf"),
    ),
]


def conversation(turn: Callable[..., Any], task: Task) -> list[Any]:
    messages: list[Any] = [{"role": "user", "content": task.request}]
    for _ in range(_MOST_TURNS):
        reply = turn(messages=messages, tools=task.tools, temperature=0, max_tokens=1024)
        message = reply.choices[0].message
        fields = {"role": True, "content": True, "tool_calls": True}
        messages.append(message.model_dump(include=fields, exclude_none=True))
        for call in message.tool_calls or ():
            result = task.result(call.function.name, call.function.arguments)
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
        if not message.tool_calls:
            break
    return messages


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", required=True)
    parser.add_argument("--ways", type=int, default=4, help="1 for whole answers through openai")
    parser.add_argument("--verbose", action="store_true")
    options = parser.parse_args()
    os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = "True"  # which it would otherwise download
    litellm = partial(importlib.import_module, "litellm")
    with server("pykls", "serve", pykls.resolve(options.model), "-t", 2) as client:
        address = {"api_base": str(client.base_url), "api_key": "unused"}

        def through(**fields: Any) -> Any:
            return litellm().completion(model="openai/any", **address, **fields)

        def streamed(**fields: Any) -> Any:
            state = ChatCompletionStreamState[Any]()
            for chunk in client.chat.completions.create(model="any", stream=True, **fields):
                state.handle_chunk(chunk)
            return state.current_completion_snapshot

        ways: dict[str, Callable[..., Any]] = {
            "openai": partial(client.chat.completions.create, model="any"),
            "openai, streamed": streamed,
            "LiteLLM": through,
            "LiteLLM, streamed": lambda **fields: litellm().stream_chunk_builder(
                list(through(stream=True, **fields))
            ),
        }
        for way, turn in list(ways.items())[: options.ways]:
            with ThreadPoolExecutor(4) as pool:
                talks = list(pool.map(partial(conversation, turn), _TASKS))
            done = []
            for task, (*earlier, last) in zip(_TASKS, talks, strict=True):
                done.append(last["role"] != "tool" and task.values[2] in last.get("content", ""))
                if options.verbose:
                    print(*earlier, last, sep="\n")
            print(f"{way}: {sum(done)} of {len(done)} tasks done {done}", flush=True)


if __name__ == "__main__":
    main()
