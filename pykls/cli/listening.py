"""The flags that say where a server listens."""

from collections.abc import Callable
from typing import Any

import click


def listening_flags(port: int) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    address = click.option(
        "--host", default="127.0.0.1", show_default=True, help="The address to listen on."
    )
    number = click.option("--port", type=click.IntRange(0, 65535), default=port, show_default=True)
    names = click.option(
        "--allow-host",
        "hosts",
        multiple=True,
        metavar="NAME",
        help="On loopback, also answer to this Host header, as behind a reverse proxy; * for all.",
    )
    return lambda command: address(number(names(command)))
