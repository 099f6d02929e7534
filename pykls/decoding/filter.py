"""The Kalman-style logit filter."""

import os
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pykls._native import Handle, ffi, lib, owned
from pykls.decoding.checks import Logits, check_integer


@dataclass(frozen=True, eq=False)
class _Settings:
    gains: NDArray[np.float32]  # one for all tokens (no dimensions), or one a token
    active: int  # 0 for the whole vocabulary
    warmup: int
    centre: bool

    def build(self, n_vocab: int) -> Handle:
        check_integer("the number of logits", n_vocab, 1, lib.PYKLS_MAX_VOCABULARY)
        if self.gains.ndim and len(self.gains) != n_vocab:
            raise ValueError(
                f"the filter has gains for {len(self.gains):,} tokens, "
                f"but the vocabulary has {n_vocab:,}"
            )
        gains = ffi.from_buffer("float[]", np.full(n_vocab, self.gains, dtype=np.float32))
        settings = ffi.new(
            "pykls_filter_settings *", (n_vocab, gains, self.active, self.warmup, self.centre)
        )
        return owned(lib.pykls_filter_new(settings), lib.pykls_filter_free)


class Filter:
    """Smooths one sequence's logits from step to step. Make one with `Filter.from_gains`."""

    def __init__(self, _settings: _Settings) -> None:
        if not isinstance(_settings, _Settings):
            raise TypeError("make a Filter with Filter.from_gains")
        self._settings = _settings
        # The vocabulary's size may be known only from the first step.
        self._state: Handle = None
        self._n_vocab = 0

    @classmethod
    def from_gains(
        cls,
        gain: ArrayLike,
        active: int | None = 1024,
        *,
        bands: ArrayLike | None = None,
        warmup: int = 2,
        centre: bool = True,
    ) -> "Filter":
        """A filter that moves each estimate by `gain` of the way to the new logit.

        Args:
            gain: In (0, 1], where 1 changes nothing. One number, one a token, or one a band.
            active: How many tokens keep an estimate. None means the whole vocabulary.
            bands: For each token, its index into `gain`.
            warmup: How many steps after a reset pass logits through.
            centre: Track logits relative to their mean, whose level jumps from step to step.
        """
        return cls(
            _Settings(
                _gains_by_token(gain, bands),
                0 if active is None else check_integer("active", active, 1),
                check_integer("warmup", warmup, 0),
                bool(centre),
            )
        )

    @classmethod
    def from_gguf(cls, path: str | os.PathLike[str]) -> "Filter":
        """Reserved for filters stored in a model file, which this release cannot read."""
        raise NotImplementedError("this release has no stored filters; use Filter.from_gains")

    def step(self, logits: ArrayLike) -> Logits:
        """Take the next step's logits, and return the filtered ones as a new array."""
        observed = np.asarray(logits, dtype=np.float32, order="C")
        if observed.ndim != 1:
            raise ValueError(f"logits must have one dimension, got shape {observed.shape}")
        if self._state is None:
            self._state, self._n_vocab = self._settings.build(len(observed)), len(observed)
        if len(observed) != self._n_vocab:
            raise ValueError(f"expected {self._n_vocab:,} logits, got {len(observed):,}")
        filtered = np.empty_like(observed)
        status = lib.pykls_filter_step(
            self._state, ffi.from_buffer("float[]", observed), ffi.from_buffer("float[]", filtered)
        )
        if status != lib.PYKLS_OK:
            raise ValueError("logits must not be NaN, +inf or above 1e30")
        return filtered

    def reset(self) -> None:
        """Forget all estimates, to start another sequence."""
        if self._state is not None:
            lib.pykls_filter_reset(self._state)

    def clone(self) -> "Filter":
        """An independent copy with the same estimates, for another beam or sequence."""
        copy = type(self)(self._settings)
        if self._state is not None:
            copy._state = owned(lib.pykls_filter_clone(self._state), lib.pykls_filter_free)
            copy._n_vocab = self._n_vocab
        return copy

    def __copy__(self) -> "Filter":
        return self.clone()

    def __deepcopy__(self, memo: object) -> "Filter":
        return self.clone()

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle keeps the settings, and starts a new sequence."""
        settings = self._settings
        return _unpickle, (settings.gains, settings.active, settings.warmup, settings.centre)


def _unpickle(gains: ArrayLike, active: int, warmup: int, centre: bool) -> Filter:
    return Filter.from_gains(gains, active or None, warmup=warmup, centre=centre)


def fresh_state(kls: Filter, n_vocab: int) -> Handle:
    """A C filter with the settings of `kls`, and none of its estimates."""
    return kls._settings.build(n_vocab)


def _gains_by_token(gain: ArrayLike, bands: ArrayLike | None) -> NDArray[np.float32]:
    gains = np.array(gain, dtype=np.float32)
    if gains.ndim > 1 or gains.size == 0:
        raise ValueError(f"gain must be a number or a flat sequence, got shape {gains.shape}")
    outside = gains[~((gains > 0) & (gains <= 1))]
    if outside.size:
        raise ValueError(f"gain must be above 0 and at most 1, got {outside[0]:g}")
    if bands is None:
        return gains.reshape(()) if gains.size == 1 else gains
    band_of = np.asarray(bands)
    if band_of.ndim != 1 or band_of.dtype.kind not in "iu":
        raise ValueError("bands must be a flat sequence of integers, one for each token")
    unknown = band_of[(band_of < 0) | (band_of >= gains.size)]
    if unknown.size:
        raise ValueError(f"bands must be from 0 to {gains.size - 1}, got {unknown[0]}")
    return np.asarray(gains.reshape(-1)[band_of])
