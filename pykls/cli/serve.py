"""`pykls serve`"""

import ipaddress
from functools import partial
from pathlib import Path
from typing import Any

import click
import llama_cpp

from pykls.backend.limits import trained_context
from pykls.chat.defaults import CONTEXT
from pykls.cli.model_flags import ModelChoice, model_flags
from pykls.cli.terminal.printing import note
from pykls.gguf.shards import ModelFile


@click.command()
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option("--port", type=click.IntRange(0, 65535), default=8000, show_default=True)
@click.option(
    "--api-key", "--api_key", envvar="PYKLS_API_KEY", show_envvar=True, help="Require this key."
)
@click.option("-a", "--alias", help="The model's name in responses.  [default: its file's]")
@click.option(
    "--cors-origin",
    "origins",
    multiple=True,
    metavar="URL",
    help="Let web pages from here in, or * for all. Those on this machine always are.",
)
@click.option("--logits-all", is_flag=True, help="Allow logprobs, at a cost in speed and memory.")
@click.option("--embeddings", "--embedding", is_flag=True, help="Allow /v1/embeddings.")
@model_flags
def serve(
    host: str,
    port: int,
    api_key: str | None,
    alias: str | None,
    origins: tuple[str, ...],
    logits_all: bool,
    embeddings: bool,
    **flags: Any,
) -> None:
    """Serve a model through OpenAI's API.

    MODEL is a GGUF file, any shard of one, or a hub repository as org/repo[:QUANT]. The sampling
    flags hold where a request is silent.
    """
    try:
        from pykls.server.access import Access
        from pykls.server.generation import Served
        from pykls.server.running import Server, bind
    except ModuleNotFoundError as error:
        raise ImportError(f"serving needs {error.name}; install pykls[server]") from None

    if api_key == "":
        raise click.BadParameter("it is empty.", param_hint="'--api-key'")
    choice = ModelChoice(flags)
    arguments = partial(_arguments, flags["context"], logits_all, embeddings)
    with bind(host, port) as listener, choice.loaded(arguments) as hosted:
        name = alias or Path(hosted.llm.model_path).name
        address, port = listener.getsockname()[:2]
        if not api_key and not ipaddress.ip_address(address).is_loopback:
            note("[anyone who can reach this machine can use the model; --api-key prevents that]")
        url = f"http://{f'[{address}]' if ':' in address else address}:{port}/v1"
        note(f"Serving {name} at {url}, context {hosted.llm.n_ctx()}", dim=False)
        served = Served(hosted.llm, name, hosted.sampling)
        Server(served, Access(api_key, origins)).serve_on(listener)


def _arguments(
    context: int | None, logits_all: bool, embeddings: bool, file: ModelFile
) -> dict[str, Any]:
    if not embeddings:
        return {"logits_all": logits_all}
    # A text is pooled within one batch.
    batch = min(context or CONTEXT, trained_context(file))
    pooling = file.setting("pooling_type") or llama_cpp.LLAMA_POOLING_TYPE_MEAN
    arguments = {"embedding": True, "n_batch": batch, "n_ubatch": batch, "pooling_type": pooling}
    return arguments | {"logits_all": logits_all}
