"""The flags that limit a model's thinking."""

from collections.abc import Callable
from typing import Any

import click

from pykls._checks import INT32_MAX


class _Budget(click.IntRange):
    name = "budget, which is auto or a number of tokens"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        return value if value == "auto" else super().convert(value, param, ctx)


def budget_flags(command: Callable[..., Any]) -> Callable[..., Any]:
    tokens = click.option(
        "--reasoning-budget",
        type=_Budget(-1, INT32_MAX),
        metavar="N|auto",
        help="The most tokens of thinking; -1 for no limit. With auto, it ends once its answer "
        "has settled.  [default: auto in a chat, and else -1]",
    )
    message = click.option(
        "--reasoning-budget-message",
        metavar="TEXT",
        help="Written at the end of thinking whose tokens are spent.",
    )
    return tokens(message(command))
