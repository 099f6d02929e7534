"""What requantizing cost, or would cost."""

import itertools
import math
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass

from pykls.gguf.header import type_name
from pykls.gguf.tables import table_bytes
from pykls.quantize.pow2.encoder import ErrorSums
from pykls.quantize.pow2.pieces import sample
from pykls.quantize.pow2.plan import Action, Plan, Step
from pykls.quantize.pow2.workers import add_up, encode_in_order

_SAMPLED_WEIGHTS = 2**16
_SAMPLED_PLACES = 4


@dataclass(frozen=True)
class Row:
    """One tensor, or all with the same change of type. Errors are shares of the RMS weight."""

    name: str
    type: str
    new_type: str
    action: Action
    weights: int
    error_before: float | None
    error_after: float | None


@dataclass(frozen=True)
class CostReport:
    tensors: list[Row]
    types: list[Row]
    errors_are_estimates: bool  # for want of a source
    bytes_before: int
    promotion_bytes: int  # what promotion adds, or would add
    promoted_tensors: int
    promotable_types: list[str]  # that lose quality, and were not promoted
    dropped_filter: bool


def sample_errors(plan: Plan, threads: int) -> dict[str, ErrorSums]:
    """From a few places in each tensor, scaled up to all of it."""

    def cut(step: Step, span: range) -> list[range]:
        share = len(span) * _SAMPLED_WEIGHTS // step.ref.tensor.elements
        return list(sample(span, share, _SAMPLED_PLACES))

    errors = {}
    with closing(encode_in_order(plan.work, cut, threads)) as encoded:
        for name, group in itertools.groupby(encoded, lambda piece: piece.step.ref.name):
            step = plan.steps[name]
            total = add_up(step, (piece.squares for piece in group))
            errors[name] = total.scaled_to(step.ref.tensor.elements)
    return errors


def make_report(plan: Plan, errors: Mapping[str, ErrorSums]) -> CostReport:
    kinds: dict[tuple[int, int, Action], list[Step]] = {}
    for step in plan.steps.values():
        kinds.setdefault((step.ref.tensor.ggml_type, step.new_type, step.action), []).append(step)
    return CostReport(
        tensors=[_row(name, [step], errors) for name, step in plan.steps.items()],
        types=[_row(_count(steps), steps, errors) for steps in kinds.values()],
        errors_are_estimates=any(step.source is None for step in plan.work),
        bytes_before=plan.model.size_bytes,
        promotion_bytes=sum(step.growth(step.promoted_type) for step in plan.work),
        promoted_tensors=sum(step.new_type != step.ref.tensor.ggml_type for step in plan.work),
        promotable_types=sorted(
            {type_name(step.new_type) for step in plan.work if step.promoted_type != step.new_type}
        ),
        dropped_filter=bool(plan.work) and table_bytes(plan.model) > 0,
    )


def _count(steps: list[Step]) -> str:
    return f"{len(steps):,} tensor{'s' if len(steps) > 1 else ''}"


def _row(name: str, steps: list[Step], errors: Mapping[str, ErrorSums]) -> Row:
    first = steps[0]
    squares = sum((errors.get(step.ref.name, ErrorSums()) for step in steps), ErrorSums())
    before, after = (
        math.sqrt(error / (squares.weights or 1)) if first.action == "requantized" else None
        for error in (squares.before, squares.after)
    )
    weights = sum(step.ref.tensor.elements for step in steps)
    old_type, new_type = first.ref.tensor.type_name, type_name(first.new_type)
    return Row(name, old_type, new_type, first.action, weights, before, after)
