"""llama.cpp's flags for devices, batches and the KV cache."""

import math
import re
from collections.abc import Callable
from typing import Any

import click

from pykls._checks import INT32_MAX
from pykls.backend.devices import devices
from pykls.backend.limits import CACHE_TYPES, MAX_CONTEXT
from pykls.backend.rpc import add_server
from pykls.chat.model import BATCH, CACHE_TYPE

# Each is the field of `ModelSettings` that a flag sets.
_FIELDS = ("rpc", "devices", "tensor_split", "n_cpu_moe", "n_batch", "n_ubatch", "type_k", "type_v")


def _names(_context: click.Context, _flag: click.Parameter, text: str | None) -> tuple[str, ...]:
    names = () if text is None else tuple(each.strip() for each in text.split(","))
    if not all(names) or len(set(names)) < len(names):
        raise click.BadParameter(f"name each once, with commas between them; got {text!r}.")
    return names


def _shares(_context: click.Context, _flag: click.Parameter, text: str | None) -> tuple[float, ...]:
    try:
        shares = [] if text is None else [float(each) for each in re.split("[,/]+", text)]
    except ValueError:
        shares = [math.nan]
    if not all(0 <= share < math.inf for share in shares):
        raise click.BadParameter(f"give proportions of 0 or more, as in 3,1; got {text!r}.")
    # llama.cpp adds them up in 32 bits, and takes all zeros for no split.
    return tuple(share / max(shares) for share in shares) if any(shares) else ()


def _list_devices(context: click.Context, _flag: click.Parameter, is_wanted: bool) -> None:
    if is_wanted:
        for address in context.params.get("rpc", ()):
            add_server(address)
        lines = [f"{each.id}: {each}" for each in devices()]
        click.echo("\n".join(lines) or "This build of llama-cpp-python finds no GPU.")
        context.exit()


HARDWARE_FLAGS: tuple[Callable[..., Any], ...] = (
    click.option(
        "-dev",
        "--device",
        "devices",
        metavar="NAME,...",
        callback=_names,
        help="The devices to offload to, or none.  [default: every GPU and RPC server]",
    ),
    click.option(
        "--list-devices",
        is_flag=True,
        expose_value=False,
        callback=_list_devices,
        help="Show their names, and exit.",
    ),
    click.option(
        "--rpc",
        metavar="HOST:PORT,...",
        is_eager=True,  # for --list-devices
        callback=_names,
        help="Also offload to these RPC servers of llama.cpp.",
    ),
    click.option(
        "-ts",
        "--tensor-split",
        metavar="N,...",
        callback=_shares,
        help="Each device's share of the layers, as in 3,1.  [default: by free memory]",
    ),
    click.option(
        "-ncmoe",
        "--n-cpu-moe",
        type=click.IntRange(0, INT32_MAX),
        default=0,
        metavar="N",
        help="Keep the experts of the first N layers on the CPU.",
    ),
    click.option(
        "-b",
        "--batch-size",
        "n_batch",
        type=click.IntRange(1, MAX_CONTEXT),
        metavar="N",
        help=f"The most tokens in a step.  [default: {BATCH}, or -ub if that is more]",
    ),
    click.option(
        "-ub",
        "--ubatch-size",
        "n_ubatch",
        type=click.IntRange(1, MAX_CONTEXT),
        default=BATCH,
        metavar="N",
        help=f"The most tokens that are computed at once.  [default: {BATCH}]",
    ),
    *(
        click.option(
            f"-ct{part[0]}",
            f"--cache-type-{part[0]}",
            f"type_{part[0]}",
            type=click.Choice(CACHE_TYPES, case_sensitive=False),
            default=CACHE_TYPE,
            show_default=True,
            help=f"The type of the cache's {part}.",
        )
        for part in ("keys", "values")
    ),
)


def hardware_settings(flags: dict[str, Any]) -> dict[str, Any]:
    return {name: flags[name] for name in _FIELDS}
