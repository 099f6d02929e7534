"""Real servers on a loopback port. Run as a program, it is `pykls serve` with its batches noted."""

import json
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING
from unittest import mock

from pykls.backend.arrays import Logits
from pykls.backend.context import Context, Entry
from pykls.cli import main

if TYPE_CHECKING:
    import openai


@contextmanager
def server(*arguments: object) -> Iterator["openai.OpenAI"]:
    """`arguments` follow `python -m`."""
    import openai

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", *arguments, "--host", "127.0.0.1", "--port", port]
    quiet = subprocess.DEVNULL
    with subprocess.Popen(list(map(str, command)), stdout=quiet, stderr=quiet) as process:
        url = f"http://127.0.0.1:{port}/v1"
        client = openai.OpenAI(base_url=url, api_key="-", max_retries=0, timeout=3600)
        try:
            while process.poll() is None:
                with suppress(openai.APIConnectionError):
                    client.models.list()
                    break
                time.sleep(0.2)
            yield client
        finally:
            process.terminate()


def take_batches(record: Path) -> list[tuple[float, float, list[Entry]]]:
    """Those since the last call, each after the times at which it began and ended."""
    lines = record.read_text().splitlines()
    record.write_text("")
    return [tuple(json.loads(line)) for line in lines]


def _serve_and_record(record: Path) -> None:
    decode = Context.decode

    def recorded(context: Context, entries: Sequence[Entry]) -> Logits:
        start = time.perf_counter()
        logits = decode(context, entries)
        print(json.dumps([start, time.perf_counter(), entries]), file=file, flush=True)
        return logits

    with record.open("a") as file, mock.patch.object(Context, "decode", recorded):
        main()


if __name__ == "__main__":
    _serve_and_record(Path(sys.argv.pop(1)))
