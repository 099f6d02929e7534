"""What the inputs of some matrices say about how to round them.

A row's errors e cost e H e, where H holds the inputs' second moments. A few thousand tokens give a
poor H for a wide matrix, so it is shrunk towards its diagonal by as much as held-out tokens ask.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import blas, lapack

from pykls.backend.arrays import Floats
from pykls.quantize.gptq.products import STRIPE, Operand
from pykls.quantize.gptq.threads import Threads

Order = NDArray[np.intp]

# In columns for each token, which is how the sampling error of H grows.
_SHRINKAGES = (1.5, 5)
# For text unlike ours: no direction is taken to be unused, or any column.
_LEAST_SHRINKAGE = 0.1
_RIDGE = 0.05  # of the median column's moment
# Later stages get their turn at the same errors, and a whole step harms text unlike ours.
_DRIFT_STEP = 0.5
_LEAST_MOMENT = 1e-30
_SINK_WEIGHT, _FIRST_TOKEN_WEIGHT = 16, 4


@dataclass(frozen=True)
class Batch:
    inputs: Floats  # in the model as quantized so far
    weights: Floats  # of the tokens, so that a few huge ones are not all that counts
    # The source's inputs, or the outputs to aim at. None if only the rounding is to be made up for.
    targets: Floats | None
    starts_text: bool = False

    def stressed(self) -> "Batch":
        """With more weight on attention sinks, whose errors reach every later token."""
        most = np.ones_like(self.weights)
        most[: self.starts_text] = _FIRST_TOKEN_WEIGHT
        return replace(self, weights=np.minimum(_SINK_WEIGHT * self.weights, most))

    def moments(self) -> Floats:
        """As it is, and stressed."""
        weights = np.array([self.weights, self.stressed().weights])
        return np.asarray(weights**2 @ np.square(self.inputs))


@dataclass(frozen=True)
class Samples:
    fit: list[Batch]
    tune: list[Batch]
    aims_at_outputs: bool

    @classmethod
    def of(cls, batches: list[Batch], tuned: int, aims_at_outputs: bool) -> "Samples":
        """The first are for tuning."""
        parts = batches[tuned:], batches[:tuned]
        fit, tune = ([each for each in part if len(each.inputs)] for part in parts)
        return cls(fit, tune, aims_at_outputs)

    @property
    def tokens(self) -> int:
        return sum(len(batch.inputs) for batch in self.fit)

    def arranged(self, batch: Batch, order: Order) -> tuple[Floats, Floats | None]:
        """Weighted, with columns in `order`: the inputs, and the outputs or the inputs' errors."""
        weights = batch.weights[:, None]
        inputs = batch.inputs.take(order, axis=1)
        inputs *= weights
        if batch.targets is None:
            return inputs, None
        if self.aims_at_outputs:
            return inputs, batch.targets * weights
        return inputs, batch.targets.take(order, axis=1) * weights - inputs


@dataclass(frozen=True)
class Probe:
    """Some rows of the matrices, on which choices are judged."""

    rows: Order  # their numbers, if there is only one matrix
    weights: Floats


@dataclass(frozen=True)
class Fit:
    """Columns are in `order` throughout, which puts those that matter most last."""

    order: Order
    factor: Floats  # only its lower triangle counts; H is that times its transpose
    drift: Floats | None  # to be added to the weights, to undo the errors of earlier layers
    aims_at_outputs: bool
    loss: Callable[[slice, Floats], float]  # held out, if these rows of the probe had these weights

    def wanted(self, rows: range, weights: Floats) -> Floats:
        """The weights to come close to, with a row for each column."""
        columns = np.ascontiguousarray(weights.T[self.order])
        if self.drift is None:
            return columns
        columns += (
            self.drift[:, rows.start : rows.stop] if self.aims_at_outputs else self.drift @ columns
        )
        return columns


def fit(
    samples: Samples,
    probe: Probe,
    whole: Callable[[], Floats],
    group_lengths: Collection[int],
    threads: Threads,
    ridge: float = 0,
) -> Fit | None:
    """None if the inputs tell nothing. `ridge`, of the mean moment, favours small errors."""
    moments, stressed = np.sum(threads.map(Batch.moments, samples.fit), axis=0)
    if not (np.isfinite(stressed).all() and moments.mean() > _LEAST_MOMENT):
        return None
    order, scale = _order(stressed, group_lengths), 1 / float(moments.mean())
    hessian, cross = _sums(samples, order, threads)
    hessian *= scale
    if cross is not None:
        cross *= scale
    with threads.in_blas():
        return _solve(samples, probe, whole, order, hessian, cross, moments[order] * scale, ridge)


def _solve(
    samples: Samples,
    probe: Probe,
    whole: Callable[[], Floats],
    order: Order,
    hessian: Floats,
    cross: Floats | None,
    moments: Floats,
    ridge: float,
) -> Fit | None:
    held_out = _HeldOut(samples, probe, order, hessian, cross)
    diagonal = hessian.diagonal().copy()
    # Sinks are alike in every text, so the stress on them needs no shrinking.
    floor = _LEAST_SHRINKAGE * moments + _RIDGE * np.median(moments) + max(ridge, 1e-6)
    trials = []
    for shrinkage in _SHRINKAGES:
        damping = moments * (shrinkage * len(order) / samples.tokens) + floor
        factor = hessian if shrinkage == _SHRINKAGES[-1] else hessian.copy(order="F")
        np.fill_diagonal(factor, diagonal + damping)
        factor, failed = lapack.spotrf(factor, lower=True, clean=False, overwrite_a=True)
        if not failed:
            trials.append(held_out.judge(factor, damping))
    if not trials:
        return None

    best, drift = max(trials, key=lambda trial: trial.drift_gain), None
    if cross is not None and best.drift_gain > 0:
        # With outputs as targets this is a ridge regression that leans to the present weights.
        present = whole().take(order, axis=1).T if samples.aims_at_outputs else np.float32(0)
        cross += best.damping[:, None] * present
        drift = lapack.spotrs(best.factor, cross, lower=True, overwrite_b=True)[0]
        drift -= present
        drift *= _DRIFT_STEP * best.drift_share
    factor = min(trials, key=lambda trial: trial.noise).factor
    return Fit(order, factor, drift, samples.aims_at_outputs, held_out.loss)


@dataclass(frozen=True)
class _Damped:
    factor: Floats
    damping: Floats
    noise: float  # that rounding with this factor leaves in the outputs
    drift_share: float = 0  # how much of the drift to apply
    drift_gain: float = 0


class _HeldOut:
    """The probe's outputs on the tuning tokens."""

    def __init__(
        self, samples: Samples, probe: Probe, order: Order, hessian: Floats, cross: Floats | None
    ) -> None:
        tuned = [samples.arranged(batch, order) for batch in samples.tune]
        self._order, self._weights = order, probe.weights.take(order, axis=1)
        self._inputs = np.concatenate([inputs for inputs, _ in tuned])
        # What the outputs lack before any rounding, and how that went with the fitted inputs.
        self._missing = np.zeros((len(self._inputs), len(self._weights)), np.float32)
        self._cross = None
        if cross is None:
            return
        targets = np.concatenate([each for _, each in tuned if each is not None])
        if samples.aims_at_outputs:
            self._missing = targets[:, probe.rows] - self._inputs @ self._weights.T
            self._cross = cross[:, probe.rows] - blas.ssymm(1, hessian, self._weights.T, lower=True)
        else:
            self._missing, self._cross = targets @ self._weights.T, cross @ self._weights.T

    def judge(self, factor: Floats, damping: Floats) -> _Damped:
        whitened = blas.strsm(1, factor, self._inputs.T, lower=True)
        # Feedback passes each column's own rounding noise through the inverse of the factor.
        noise = float(np.einsum("ct,ct->c", whitened, whitened) @ factor.diagonal() ** 2)
        if self._cross is None:
            return _Damped(factor, damping, noise)
        change = whitened.T @ blas.strsm(1, factor, self._cross, lower=True)
        agreement, size = float(np.vdot(change, self._missing)), float(np.vdot(change, change))
        share = min(max(agreement / size, 0), 1) if size else 0
        return _Damped(factor, damping, noise, share, share * (2 * agreement - share * size))

    def loss(self, rows: slice, weights: Floats) -> float:
        change = weights.take(self._order, axis=1) - self._weights[rows]
        errors = self._inputs @ change.T - self._missing[:, rows]
        return float(np.vdot(errors, errors))


def _order(moments: Floats, group_lengths: Collection[int]) -> Order:
    """By rising moment, as far as keeping each group together allows."""
    keys: list[NDArray[np.floating] | Order] = [moments]
    for length in sorted(group_lengths):
        totals = moments.reshape(-1, length).sum(axis=1)
        keys += [np.arange(len(moments)) // length, np.repeat(totals, length)]
    return np.lexsort(keys)


def _sums(samples: Samples, order: Order, threads: Threads) -> tuple[Floats, Floats | None]:
    """Of the inputs' products with themselves, in the lower triangle, and with the targets."""
    columns, targets = len(order), samples.fit[0].targets
    # Each is transposed, since LAPACK takes its matrices by columns.
    hessian = np.zeros((columns, columns), np.float32)
    cross = np.zeros((0 if targets is None else targets.shape[1], columns), np.float32)

    def operands(batch: Batch) -> list[Operand]:
        arranged = samples.arranged(batch.stressed(), order)
        return [Operand.of(each.T) for each in arranged if each is not None]

    def add(batches: list[list[Operand]], start: int) -> None:
        stop = start + STRIPE
        for inputs, *others in batches:
            later = inputs.cut(start, columns)
            inputs.cut(start, stop).add_product(later, hessian[start:stop, start:])
            for each in others:
                each.add_product(inputs.cut(start, stop), cross[:, start:stop])

    for at in range(0, len(samples.fit), threads.count):
        batches = threads.map(operands, samples.fit[at : at + threads.count])
        threads.map(partial(add, batches), range(0, columns, STRIPE))
    return hessian.T, None if targets is None else cross.T
