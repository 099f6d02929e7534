"""The `pykls` command."""

import gc
import io
import logging
import signal
import sys
import warnings
from importlib import import_module
from types import FrameType
from typing import NoReturn

import click

from pykls.cli.terminal.printing import INTERRUPTED, note

# Each command's module, which names it too, and its line in the help.
_COMMANDS = {
    "chat": ("chat", "Chat with a model."),
    "serve": ("serve", "Serve a model through OpenAI's, Anthropic's and ollama's APIs."),
    "proxy": ("proxy", "Guard the answers of llama-server, ollama or vLLM."),
    "convert": ("convert", "Turn safetensors into a GGUF."),
    "quantize": ("quantize", "Quantize a model, and compensate its rounding errors."),
    "requantize": ("requantize", "Give a quantized model scales that are powers of two."),
    "calibrate": ("calibrate", "Fit a logit filter, and write a copy of the model that holds it."),
    "eval": ("evaluate", "Measure perplexity, and KL to a reference."),
    "verify": ("verify", "Check an answer's receipt, or that exact mode is exact here."),
    "inspect": ("inspect", "Show a model's tensor types, scales, filter table and hash."),
    "models": (
        "models",
        "List the models on this machine, or remove those of pykls.",
    ),
}


class _LazyGroup(click.Group):
    """Imports only the command that runs, so that help is instant."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, name: str) -> click.Command | None:
        if name not in _COMMANDS:
            return None
        module = _COMMANDS[name][0]
        gc.disable()  # imports make many objects, and none is garbage, now or later
        try:
            command: click.Command = getattr(import_module(f"pykls.cli.{module}"), module)
        finally:
            gc.freeze()
            gc.enable()
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl([(name, line) for name, (_, line) in _COMMANDS.items()])


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="pykls")
def cli() -> None:
    """Run small quantized models so that they finish their answers.

    \b
    Chat with a model from the Hugging Face hub, or with a file:
        pykls chat HuggingFaceTB/SmolLM2-135M-Instruct:Q4_0
        pykls chat model.gguf -p "Why is the sky blue?"

    \b
    Serve it to OpenAI's clients:
        pykls serve model.gguf

    \b
    Make a GGUF from safetensors:
        pykls convert openai-community/gpt2 -o gpt2.gguf --type Q8_0

    \b
    Make a small file that stays close to F16:
        pykls quantize model-F16.gguf --type Q4_K_M -o model-Q4_K_M.gguf

    \b
    Bring a quantized file closer to F16, and measure it:
        pykls calibrate model-Q4_0.gguf --reference model-F16.gguf -o better.gguf
        pykls eval better.gguf --reference model-F16.gguf --text wiki.txt

    \b
    Give a file power-of-two scales:
        pykls requantize model-Q4_K_M.gguf --source model-F16.gguf -o pow2.gguf
    """


def main() -> None:
    """Run a command. An expected failure prints one line."""
    for name in ("SIGTERM", "SIGHUP"):
        # Windows lacks the second, and nohup ignores it.
        if (number := getattr(signal, name, None)) and signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, _exit_cleanly)
    warnings.showwarning = lambda message, *_, **__: note(f"pykls: warning: {message}")
    for library in ("gguf", "huggingface_hub"):
        logging.getLogger(library).setLevel(logging.ERROR)
    _prepare_streams()
    try:
        sys.exit(cli.main(prog_name="pykls", standalone_mode=False))
    except click.exceptions.NoArgsIsHelpError as error:
        click.echo(error.format_message())
    except click.ClickException as error:
        _fail(error.format_message(), error.exit_code)
    except click.Abort:
        _fail("interrupted", INTERRUPTED)
    except ModuleNotFoundError as error:  # as after `make proxy`, which installs only its own needs
        _fail(f"{error}; run `make environment` in a clone, or install pykls again with pip", 1)
    except (ValueError, OSError, RuntimeError, MemoryError, ImportError) as error:
        _fail(str(error) or type(error).__name__, 1)


def _prepare_streams() -> None:
    if sys.platform == "win32":
        import colorama

        for stream in filter(None, (sys.stdin, sys.stdout, sys.stderr)):
            # NUL claims to be a terminal. A real console has a class of its own.
            if isinstance(getattr(stream.buffer, "raw", stream.buffer), io.FileIO):
                stream.isatty = lambda: False
        colorama.just_fix_windows_console()  # the classic console prints escapes until it is told
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(encoding=None if stream.isatty() else "utf-8", errors="replace")


def _fail(message: str, status: int) -> NoReturn:
    note(f"pykls: {' '.join(message.splitlines())}", dim=False)
    sys.exit(status)


def _exit_cleanly(number: int, _: FrameType | None) -> NoReturn:
    # Unwinding the stack removes any half-written file.
    sys.exit(128 + number)
