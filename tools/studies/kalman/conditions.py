"""The filters that the paper's plan compares, fitted to one quantized model."""

import base64
import zlib
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pykls import Filter
from pykls.calibration.moments import Moments, MomentSettings, steady_state_gain
from pykls.evaluation.runner import Runner, Window
from pykls.evaluation.scores import score
from pykls.gguf.gains import Gain, KalmanGain
from pykls.gguf.shards import ModelFile
from pykls.sampling.filter_settings import settings_for

KLS, EMA, PAIRED = "KLS", "tuned EMA", "paired gain"
BANDINGS = {"1 band": 1, KLS: 8, "16 bands": 16, "V bands": None}
AS_WRITTEN = "KLS, not centred"
DISTORTIONS = {f"Q/R times {factor}": factor for factor in (0.25, 0.5, 2, 4)}
SHUFFLED = "gains shuffled"
_ACTIVE_SIZES = (128, 512, 2048)
# The paper's grid stops at 0.9.
_ALPHAS = (*(tenths / 10 for tenths in range(1, 10)), 0.95, 0.99)

Fit = tuple[KalmanGain, dict[str, Any]]


@dataclass(frozen=True)
class Fitted:
    kalman: dict[str, Fit]
    alpha: float
    paired: Gain

    def filters(self, model: ModelFile) -> dict[str, Filter]:
        kls = self.kalman[KLS][0]
        gains: dict[str, Gain] = {name: gain for name, (gain, _) in self.kalman.items()}
        gains |= {f"M = {size}": replace(kls, active=size) for size in _ACTIVE_SIZES}
        for name, factor in DISTORTIONS.items():  # K depends on the ratio alone
            distorted = steady_state_gain(kls.q.astype(float) * factor, kls.r.astype(float))
            gains[name] = replace(kls, gain=distorted.astype(np.float32))
        gains[SHUFFLED] = replace(kls, gain=np.random.default_rng(0).permutation(kls.gain))
        gains[PAIRED] = self.paired
        filters = {name: Filter(settings_for(gain, model)) for name, gain in gains.items()}
        return filters | {EMA: Filter.from_gains(self.alpha)}

    def main_filters(self, model: ModelFile) -> dict[str, Filter | None]:
        filters = self.filters(model)
        return {"quantized": None} | {name: filters[name] for name in (EMA, KLS, PAIRED)}

    def released(self) -> dict[str, Any]:
        """For models/. README.md there explains the fields."""
        fits: dict[str, dict[str, Any]] = {}
        for name, (gain, diagnostics) in self.kalman.items():
            fits[name] = {"diagnostics": diagnostics}
            if name != "V bands":
                fits[name] |= {"Q": gain.q.tolist(), "R": gain.r.tolist(), "K": gain.gain.tolist()}
        bands = self.kalman[KLS][0].bands.astype(np.uint8).tobytes()
        fits[KLS]["band_of_token"] = {"zlib": base64.b64encode(zlib.compress(bands, 9)).decode()}
        return {"fits": fits, "ema_alpha": self.alpha}


def fit_kalman(runner: Runner, windows: list[Window]) -> dict[str, Fit]:
    centred, raw = (Moments(runner.n_vocab, MomentSettings(centre=each)) for each in (True, False))
    for window, part, logits in runner.predictions(windows):
        for moments in (centred, raw):
            if part.start == 0:
                moments.start_sequence()
            moments.add(logits, window.targets[part])
    fits = {AS_WRITTEN: _fit(raw)}
    for name, bands in BANDINGS.items():
        centred.settings = replace(centred.settings, bands=bands)
        fits[name] = _fit(centred)
    return fits


def _fit(moments: Moments) -> Fit:
    gain, diagnostics = moments.fit()
    if len(gain.gain) <= 16:
        gamma0, gamma1 = moments.autocovariances(gain.bands.astype(np.intp))
        diagnostics |= {"gamma0": gamma0.tolist(), "gamma1": gamma1.tolist()}
    return gain, diagnostics


def tune_alpha(runner: Runner, windows: list[Window]) -> float:
    _, *scores = score(runner, windows, [Filter.from_gains(alpha) for alpha in _ALPHAS], None)
    return _ALPHAS[int(np.argmin([each.surprise.mean() for each in scores]))]
