"""Options that several commands share."""

import math
from typing import Any

import click

from pykls._checks import INT32_MAX
from pykls.backend.limits import MAX_THREADS


class Number(click.FloatRange):
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        number = super().convert(value, param, ctx)
        if math.isnan(number):
            self.fail(f"{value} is not a number.", param, ctx)
        return number


threads = click.option("-t", "--threads", type=click.IntRange(1, MAX_THREADS), help="CPU threads.")
gpu_layers = click.option(
    "-ngl",
    "--gpu-layers",
    "--n-gpu-layers",
    type=click.IntRange(-1, INT32_MAX),
    default=0,
    help="Layers to put on the GPU; -1 for all.",
)
exact = click.option(
    "--exact", is_flag=True, help="The same bits, whatever the batch, threads or processor."
)
as_json = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
promote = click.option(
    "--promote",
    is_flag=True,
    help="Move tensors without sub-scales, such as Q4_0, to a type that keeps their quality.",
)
reference = click.option(
    "--reference",
    metavar="MODEL",
    help="A closer file of the same model, such as F16 or Q8_0.  "
    "[default: the original, if pykls converted the model from a repository]",
)
