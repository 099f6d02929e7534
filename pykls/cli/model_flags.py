"""The flags that `chat` and `serve` share, and the model that they describe."""

import os
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click

from pykls._checks import INT32_MAX
from pykls.backend.aborts import on_abort
from pykls.backend.limits import MAX_CONTEXT
from pykls.backend.log import full_log, quiet_log
from pykls.chat.defaults import CONTEXT, FLASH_ATTN, TEMPERATURE, sampling_defaults
from pykls.chat.loading import load
from pykls.chat.model import ChatModel, ModelSettings
from pykls.cli import options
from pykls.cli.adapters import plain_adapters, scaled_adapters
from pykls.cli.budget_flags import budget_flags
from pykls.cli.hardware_flags import HARDWARE_FLAGS, hardware_settings
from pykls.cli.sampling import SETTINGS
from pykls.cli.templates import given_variables, read_template
from pykls.cli.terminal.printing import note
from pykls.convert.resolve import open_named
from pykls.guard.early_exit import ReasoningBudget
from pykls.guard.settings import SENSITIVITIES, Guard

_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "repeat_penalty")


class _Layers(click.IntRange):
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if value in ("auto", "all"):
            return None if value == "auto" else -1
        return super().convert(value, param, ctx)


_FLAGS: tuple[Callable[..., Any], ...] = (
    click.argument("model"),
    # llama.cpp's users put one of these before the model, out of habit.
    click.option("-m", "-hf", "announces_model", is_flag=True, expose_value=False, hidden=True),
    click.option("--no-guard", is_flag=True, help="Never rewind."),
    click.option(
        "--guard-sensitivity",
        type=options.Number(*SENSITIVITIES),
        default=Guard.sensitivity,
        show_default=True,
        help="At 2 an alarm takes half the evidence, at 0.5 twice as much.",
    ),
    click.option("--no-kls", is_flag=True, help="Never filter logits."),
    click.option(
        "--exact/--no-exact",
        default=None,
        help="The same bits, whatever the batch, threads or processor.  "
        "[default: on where that is quicker, on a CPU]",
    ),
    click.option(
        "--speculate/--no-speculate",
        default=None,
        help="Guess ahead where the answer copies earlier text. In exact mode that cannot change "
        "the answer.  [default: on in exact mode]",
    ),
    click.option(
        "-n",
        "--predict",
        "--n-predict",
        "max_tokens",
        type=SETTINGS["n-predict"].kind,
        help="The most tokens in an answer.  [default: -1, as many as fit]",
    ),
    click.option(
        "-c",
        "--ctx-size",
        "context",
        type=click.IntRange(0, MAX_CONTEXT),
        help=f"Tokens of context; 0 for the model's own.  [default: at most {CONTEXT}]",
    ),
    options.threads,
    click.option(
        "-fa",
        "--flash-attn",
        type=click.Choice(["on", "off", "auto"]),
        default=FLASH_ATTN,
        show_default=True,
        help="Flash attention. With auto, a GPU and exact mode have it, and a CPU otherwise not.",
    ),
    click.option(
        "-ngl",
        "--gpu-layers",
        "--n-gpu-layers",
        type=_Layers(-1, INT32_MAX),
        metavar="N",
        help="Layers to put on the GPU, or all.  [default: auto, as many as fit]",
    ),
    *HARDWARE_FLAGS,
    click.option(
        "--temp",
        "temperature",
        type=SETTINGS["temp"].kind,
        help=f"0 always takes the likeliest token.  [default: the file's, or {TEMPERATURE}]",
    ),
    *(
        click.option(f"--{name}", type=SETTINGS[name].kind, help=f"{SETTINGS[name].meaning}.")
        for name in ("top-k", "top-p", "min-p", "repeat-penalty")
    ),
    click.option(
        "--lora",
        multiple=True,
        metavar="FILE",
        help="Apply this LoRA adapter, a GGUF file. Separate several with commas.",
    ),
    click.option(
        "--lora-scaled",
        multiple=True,
        metavar="FILE:SCALE",
        # Read at once, or `FILE SCALE` would only be told of an extra argument.
        callback=lambda _context, _flag, values: scaled_adapters(values),
        help="The same, at another strength.",
    ),
    click.option(
        "--reasoning",
        type=click.Choice(["on", "off", "auto"]),
        default="auto",
        help="Whether a reasoning model thinks first.  [default: auto, as its template says]",
    ),
    budget_flags,
    click.option(
        "--chat-template-file", type=Path, metavar="FILE", help="A Jinja template to use instead."
    ),
    click.option("--chat-template-kwargs", metavar="JSON", help="An object of template variables."),
    click.option("-v", "--verbose", is_flag=True, help="Show llama.cpp's log."),
)


def model_flags(command: Callable[..., Any]) -> Callable[..., Any]:
    for flag in reversed(_FLAGS):
        command = flag(command)
    return command


def _give_up(cause: str) -> None:
    note(f"pykls: {cause}", dim=False)
    os._exit(1)  # no exception can pass through ggml


@dataclass(frozen=True)
class Hosted:
    llm: ChatModel
    sampling: dict[str, Any]
    max_tokens: int | None


class ModelChoice:
    """Checks the flags at once, and loads the model later."""

    def __init__(self, flags: dict[str, Any]) -> None:
        if flags["max_tokens"] == 0:
            raise click.BadParameter("0 tokens is no answer; -1 means no limit.", param_hint="'-n'")
        self._flags: dict[str, Any] = (
            flags | {"max_tokens": None} if flags["max_tokens"] == -1 else flags
        )
        self._adapters = plain_adapters(flags["lora"]) + flags["lora_scaled"]
        template_file = flags["chat_template_file"]
        self._template = (
            (read_template(template_file), str(template_file)) if template_file else None
        )
        self._variables = given_variables(flags["reasoning"], flags["chat_template_kwargs"])
        # Some templates have no switch.
        tokens = 0 if flags["reasoning"] == "off" else flags["reasoning_budget"]
        self._budget = ReasoningBudget.of(tokens, flags["reasoning_budget_message"])

    @contextmanager
    def loaded(self, **others: Any) -> Iterator[Hosted]:
        """`others` are fields of `ModelSettings`."""
        flags = self._flags
        file = open_named(flags["model"])
        given = {name: flags[name] for name in _SAMPLING if flags[name] is not None}
        settings = ModelSettings(
            n_ctx=flags["context"],
            n_gpu_layers=flags["gpu_layers"],
            n_threads=flags["threads"],
            flash_attn=flags["flash_attn"],
            exact=flags["exact"],
            speculate=flags["speculate"],
            kls=not flags["no_kls"],
            guard=Guard(sensitivity=flags["guard_sensitivity"]),
            template=self._template,
            adapters=self._adapters,
            chat_template_kwargs=self._variables,
            budget=self._budget,
            **hardware_settings(flags),
            **others,
        )
        with (
            on_abort(_give_up),
            full_log() if flags["verbose"] else quiet_log(),
            closing(load(file, settings, note)) as llm,
        ):
            llm.is_guarded = not flags["no_guard"]
            yield Hosted(llm, sampling_defaults(file) | given, flags["max_tokens"])
