"""The checks and faults of the power-of-two paper's suite, on exact mode's arithmetic."""

from dataclasses import dataclass, replace

import numpy as np

from tools.studies.common import arithmetic
from tools.studies.common.arithmetic import Array

ROUNDING_FAULTS = (
    "scales narrowed to bfloat16",
    "an extra rounding between the scales",
    "the scales multiplied first",
    "the scale applied inside the sum",
    "the last rounding truncates",
)
# No GGUF block is deep enough for these, so both sides repeat each block this many times.
DEPTH_FAULTS = {"a depth that overflows INT32": 40001, "sums above 2^24": 129}
OPERAND_FAULTS = ("one weight a step off", "one scale an ulp off", "all new operands")
NULL_FAULT = "null: times one, plus zero"
SHARES = (0.0, 0.01, 1.0)  # of the outputs that a rounding fault touches; at least one


@dataclass(frozen=True)
class Operands:
    integers: Array
    scales: Array
    activations: Array


@dataclass(frozen=True)
class Side:
    operands: Operands
    sums: Array
    outputs: Array


def to_bfloat16(values: Array, truncating: bool = False) -> Array:
    bits = values.view(np.uint32)
    rounded = bits if truncating else bits + np.uint32(0x7FFF) + (bits >> 16 & 1)
    return (rounded & np.uint32(0xFFFF0000)).view(np.float32)


def compute(operands: Operands, fault: str, narrow: bool) -> Side:
    """`narrow` rounds outputs to bfloat16, as the paper's are; ggml's are float32."""
    operands = _tampered(operands, fault)
    codes, units = arithmetic.quantize(operands.activations)
    sums = arithmetic.lane_sums(operands.integers, codes) * np.int32(DEPTH_FAULTS.get(fault, 1))
    scales, units = operands.scales[None, :, :, None], units[:, None]
    if fault == "scales narrowed to bfloat16":
        scales = to_bfloat16(scales)
    if fault == "the scales multiplied first":
        scales, units = scales * units[..., None, None], np.ones_like(units)
    terms = sums.astype(np.float32) * scales
    if fault == "the scale applied inside the sum":
        products = operands.integers[None].astype(np.float32) * codes[:, None]
        terms = np.add.accumulate(products * scales[..., None], axis=-1)[..., -1]
    first, second = arithmetic.last_addends(terms)
    total, truncates = first + second, fault == "the last rounding truncates"
    if truncates and not narrow:
        overshoots = np.abs(total) > np.abs(first.astype(np.float64) + second)
        total = np.where(overshoots, np.nextafter(total, np.float32(0)), total)
    if fault == "an extra rounding between the scales" and narrow:
        total = to_bfloat16(total)
    outputs = (
        total * units * np.float32(1) + np.float32(0) if fault == NULL_FAULT else total * units
    )
    return Side(operands, sums, to_bfloat16(outputs, truncates) if narrow else outputs)


def _tampered(operands: Operands, fault: str) -> Operands:
    integers, scales = operands.integers.copy(), operands.scales.copy()
    if fault == "one weight a step off":
        integers.flat[0] ^= 1
    elif fault == "one scale an ulp off":
        scales.flat[0] = np.nextafter(np.float16(scales.flat[0]), np.float16(np.inf))
    elif fault == "all new operands":
        integers = np.roll(integers, 1, axis=0)
    return replace(operands, integers=integers, scales=scales)


def confined(faulty: Side, sound: Side, share: float, random: np.random.Generator) -> Side:
    chosen = random.random(sound.outputs.shape) < share
    chosen.flat[random.integers(chosen.size)] = True
    return replace(faulty, outputs=np.where(chosen, faulty.outputs, sound.outputs))


def failed_checks(sound: Side, other: Side, repeats: int, narrow: bool) -> set[int]:
    """Checks 1 to 6. `repeats` is how often each block was repeated."""
    ours, theirs = sound.operands, other.operands
    codes, _ = arithmetic.quantize(ours.activations)
    wide = arithmetic.lane_sums(ours.integers, codes, np.int64) * repeats
    bound = 4 * repeats * 128 * 16383
    spacing = np.spacing(np.maximum(abs(sound.outputs), abs(other.outputs))) * (
        65536 if narrow else 1
    )
    passed = {
        1: all(np.array_equal(each, vars(theirs)[name]) for name, each in vars(ours).items()),
        2: bound < 2**31,
        3: np.abs(wide).max() <= 2**24,
        4: np.array_equal(sound.sums, wide) and np.array_equal(other.sums, wide),
        5: sound.outputs.tobytes() == other.outputs.tobytes(),
        6: (np.abs(sound.outputs - other.outputs) <= spacing).all(),
    }
    return {number for number, holds in passed.items() if not holds}


def trials(
    operands: Operands, kernel_outputs: Array, narrow: bool, random: np.random.Generator
) -> list[tuple[str, set[int]]]:
    """The checks that each fault fails. The sound side's outputs are the real kernel's."""
    sound = compute(operands, "", narrow)
    sound = replace(sound, outputs=to_bfloat16(kernel_outputs) if narrow else kernel_outputs)
    results = []
    for fault in (*ROUNDING_FAULTS, *DEPTH_FAULTS, *OPERAND_FAULTS, NULL_FAULT):
        faulty = compute(operands, fault, narrow)
        shares = SHARES if fault in ROUNDING_FAULTS else (1.0,)
        base = faulty if fault in DEPTH_FAULTS else sound
        for share in shares:
            other = confined(faulty, base, share, random)
            results.append((fault, failed_checks(base, other, DEPTH_FAULTS.get(fault, 1), narrow)))
    return results
