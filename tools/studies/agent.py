"""Tasks of two dependent tool calls, through the real clients of each API.

    python -m tools.studies.agent --model MODEL [--clients NAME ...] [--tasks N] [--exact]

The second call's argument is known only from the first one's result, and the answer only from the
second one's. The model decides when to call.
"""

import argparse
import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice
from typing import Any

import pykls
from tools.bench.serving import server
from tools.dev.clients import CLIENTS, Errand, ModelTurn

_MOST_TURNS = 4


@dataclass(frozen=True)
class Task:
    """The first function maps the first of the values to the second, and the other on."""

    request: str
    functions: tuple[tuple[str, str], tuple[str, str]]  # their names and descriptions
    keys: tuple[str, str, str]
    values: tuple[str, str, str]

    def errand(self) -> Errand:
        def function(name: str, description: str, key: str) -> dict[str, Any]:
            schema = {"type": "object", "required": [key], "properties": {key: {"type": "string"}}}
            return {"name": name, "description": description, "parameters": schema}

        functions = [function(*self.functions[step], self.keys[step]) for step in range(2)]
        return Errand(self.request, functions, self._result, streams=True)

    def is_done(self, last: ModelTurn) -> bool:
        return not last.calls and self.values[2] in last.text and "tool_call>" not in last.text

    def _result(self, name: str, arguments: Any) -> str:
        for step, (known, _) in enumerate(self.functions):
            if (name, arguments) == (known, {self.keys[step]: self.values[step]}):
                return json.dumps({self.keys[step + 1]: self.values[step + 1]})
        return json.dumps({"error": "not found"})


# How a template without past calls gets its results was chosen on these.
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", required=True)
    parser.add_argument("--clients", nargs="+", choices=CLIENTS, default=list(CLIENTS))
    parser.add_argument("--tasks", type=int, default=len(_TASKS))
    parser.add_argument("--exact", action="store_true")
    parser.add_argument("--verbose", action="store_true")
    options = parser.parse_args()
    flags, tasks = ["-t", 2] + ["--exact"] * options.exact, _TASKS[: options.tasks]
    with server("pykls", "serve", pykls.resolve(options.model), *flags) as listening:
        url, first = str(listening.base_url).removesuffix("/v1/"), None
        for name in options.clients:
            begun = [CLIENTS[name](url, each.errand()) for each in tasks]
            with ThreadPoolExecutor(4) as pool:
                talks = list(pool.map(lambda turns: list(islice(turns, _MOST_TURNS)), begun))
            first = first or talks
            done = [task.is_done(talk[-1]) for task, talk in zip(tasks, talks, strict=True)]
            if options.verbose:
                print(*talks, sep="\n")
            same = sum(a == b for a, b in zip(talks, first, strict=True))
            reasoned = sum(any(turn.reasoning for turn in talk) for talk in talks)
            print(f"{name}: {sum(done)} of {len(done)} done {done}; {reasoned} with reasoning")
            print(f"  {same} are the first client's, in every word", flush=True)


if __name__ == "__main__":
    main()
