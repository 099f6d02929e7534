"""The sampling settings by llama.cpp's names, for the flags and for `/set`."""

from typing import Any, NamedTuple

import click

from pykls._checks import INT32_MAX
from pykls.backend.samplers import RANDOM_SEED
from pykls.cli.options import Number


class SamplingSetting(NamedTuple):
    field: str  # of `SamplingParams`, but for max_tokens
    kind: "click.ParamType[Any]"
    meaning: str
    aliases: tuple[str, ...] = ()


_SHARE, _FACTOR, _PENALTY = Number(0, 1), Number(0, 100), Number(-2, 2)
_COUNT, _LIMIT = click.IntRange(0, INT32_MAX), click.IntRange(-1, INT32_MAX)

COMMON = {
    "temp": SamplingSetting("temperature", _FACTOR, "0 always takes the likeliest token"),
    "top-k": SamplingSetting("top_k", _COUNT, "0 turns it off"),
    "top-p": SamplingSetting("top_p", _SHARE, "1 turns it off"),
    "min-p": SamplingSetting("min_p", _SHARE, "0 turns it off"),
    "repeat-penalty": SamplingSetting(
        "repeat_penalty", Number(0, 100, min_open=True), "1 turns it off"
    ),
    "repeat-last-n": SamplingSetting(
        "last_n_tokens_size", _LIMIT, "the penalties' window; -1 for all"
    ),
    "presence-penalty": SamplingSetting("presence_penalty", _PENALTY, "0 turns it off"),
    "frequency-penalty": SamplingSetting("frequency_penalty", _PENALTY, "0 turns it off"),
    "n-predict": SamplingSetting(
        "max_tokens", _LIMIT, "the most tokens in an answer; -1 for no limit", ("n", "predict")
    ),
    "seed": SamplingSetting(
        "seed", click.IntRange(-1, RANDOM_SEED - 1), "of the next answer; -1 draws one", ("s",)
    ),
}
SETTINGS = COMMON | {
    "typical": SamplingSetting("typical_p", _SHARE, "1 turns it off"),
    "mirostat": SamplingSetting(
        "mirostat_mode", click.IntRange(0, 2), "its version; 0 turns it off"
    ),
    "mirostat-ent": SamplingSetting("mirostat_tau", _FACTOR, "mirostat's target entropy"),
    "mirostat-lr": SamplingSetting("mirostat_eta", _SHARE, "mirostat's learning rate"),
    "top-nsigma": SamplingSetting("top_n_sigma", Number(-1, 100), "-1 turns it off"),
    "xtc-probability": SamplingSetting("xtc_probability", _SHARE, "0 turns XTC off"),
    "xtc-threshold": SamplingSetting(
        "xtc_threshold", _SHARE, "XTC removes choices that are likelier"
    ),
    "dynatemp-range": SamplingSetting("dynatemp_range", _FACTOR, "0 keeps the temperature fixed"),
    "dynatemp-exp": SamplingSetting(
        "dynatemp_exponent", _FACTOR, "the dynamic temperature's exponent"
    ),
    "dry-multiplier": SamplingSetting("dry_multiplier", _FACTOR, "0 turns DRY off"),
    "dry-base": SamplingSetting("dry_base", Number(1, 100), "how fast DRY's penalty grows"),
    "dry-allowed-length": SamplingSetting(
        "dry_allowed_length", _COUNT, "DRY spares shorter repeats"
    ),
    "dry-penalty-last-n": SamplingSetting("dry_penalty_last_n", _LIMIT, "DRY's window; -1 for all"),
}
