"""Real servers on a loopback port."""

import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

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
