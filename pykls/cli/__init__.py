"""The `pykls` command."""

import logging
import signal
import sys
import warnings
from types import FrameType
from typing import NoReturn

import click

from pykls.cli.calibrate import calibrate
from pykls.cli.chat import chat
from pykls.cli.convert import convert
from pykls.cli.evaluate import evaluate
from pykls.cli.inspect import inspect
from pykls.cli.printing import INTERRUPTED, note
from pykls.cli.requantize import requantize


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="pykls")
def cli() -> None:
    """Run small quantized models so that they finish their answers.

    \b
    Chat with a model from the Hugging Face hub, or with a file:
        pykls chat HuggingFaceTB/SmolLM2-135M-Instruct:Q4_0
        pykls chat model.gguf -p "Why is the sky blue?"

    \b
    Make a GGUF from safetensors:
        pykls convert openai-community/gpt2 -o gpt2.gguf --type Q8_0

    \b
    Bring a quantized file closer to F16, and measure it:
        pykls calibrate model-Q4_0.gguf --reference model-F16.gguf -o better.gguf
        pykls eval better.gguf --reference model-F16.gguf --text wiki.txt

    \b
    Give a file power-of-two scales:
        pykls requantize model-Q4_K_M.gguf --source model-F16.gguf -o pow2.gguf
    """


for command in (chat, convert, requantize, calibrate, evaluate, inspect):
    cli.add_command(command)


def main() -> None:
    """Run a command. An expected failure prints one line."""
    for name in ("SIGTERM", "SIGHUP"):
        # Windows lacks the second, and nohup ignores it.
        if (number := getattr(signal, name, None)) and signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, _exit_cleanly)
    warnings.showwarning = lambda message, *_, **__: note(f"pykls: warning: {message}")
    for library in ("gguf", "huggingface_hub"):
        logging.getLogger(library).setLevel(logging.ERROR)
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(encoding=None if stream.isatty() else "utf-8", errors="replace")
    try:
        sys.exit(cli.main(prog_name="pykls", standalone_mode=False))
    except click.exceptions.NoArgsIsHelpError as error:
        click.echo(error.format_message())
    except click.ClickException as error:
        _fail(error.format_message(), error.exit_code)
    except click.Abort:
        _fail("interrupted", INTERRUPTED)
    except (ValueError, OSError, RuntimeError, MemoryError) as error:
        _fail(str(error) or type(error).__name__, 1)


def _fail(message: str, status: int) -> NoReturn:
    note(f"pykls: {' '.join(message.splitlines())}", dim=False)
    sys.exit(status)


def _exit_cleanly(number: int, _: FrameType | None) -> NoReturn:
    # Unwinding the stack removes any half-written file.
    sys.exit(128 + number)
