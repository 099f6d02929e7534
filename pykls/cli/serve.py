"""`pykls serve`"""

from typing import Any

import click

from pykls._checks import INT32_MAX
from pykls.backend.context import MAX_SLOTS
from pykls.chat.round_trip import trouble_with_calls
from pykls.cli.absent_flags import LlamaCommand
from pykls.cli.listening import listening_flags
from pykls.cli.model_flags import ModelChoice, model_flags
from pykls.cli.terminal.printing import counted, note
from pykls.engine.engine import CACHE_MIB


@click.command(cls=LlamaCommand)
@listening_flags(8000)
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
@click.option(
    "-np",
    "--parallel",
    type=click.IntRange(1, MAX_SLOTS),
    default=4,
    show_default=True,
    help="Slots: how many answers are written at once. They share the context.",
)
@click.option(
    "-cram",
    "--cache-ram",
    type=click.IntRange(0, INT32_MAX),
    default=CACHE_MIB,
    show_default=True,
    help="MiB for the prefixes of idle slots.",
)
@click.option(
    "--embeddings", "--embedding", is_flag=True, help="Allow /v1/embeddings and /api/embed."
)
@model_flags
def serve(
    host: str,
    port: int,
    hosts: tuple[str, ...],
    api_key: str | None,
    alias: str | None,
    origins: tuple[str, ...],
    parallel: int,
    cache_ram: int,
    embeddings: bool,
    **flags: Any,
) -> None:
    """Serve a model through OpenAI's, Anthropic's and ollama's APIs.

    MODEL is a GGUF file, any shard of one, a hub repository as org/repo[:QUANT], or a name that
    `pykls models` lists. The sampling flags hold where a request is silent.
    """
    try:
        from pykls.server.app import bind, is_loopback, run, url_of
        from pykls.server.local.access import Access
        from pykls.server.local.routes import LocalServer
        from pykls.server.local.served import Served
    except ModuleNotFoundError as error:
        raise ImportError(f"serving needs {error.name}; install pykls[server]") from None

    if api_key == "":
        raise click.BadParameter("it is empty.", param_hint="'--api-key'")
    choice = ModelChoice(flags)
    loading = choice.loaded(n_parallel=parallel, cache_mib=cache_ram, embeddings=embeddings)
    with bind(host, port) as listener, loading as hosted:
        name = alias or hosted.llm.file.name
        url = f"{url_of(listener)}/v1"
        facts = f"{hosted.llm.kernels}, context {hosted.llm.n_ctx}, {counted(parallel, 'slot')}"
        note(f"Serving {name} at {url}, {facts}", dim=False)
        if not api_key and not is_loopback(listener.getsockname()[0]):
            note("[anyone who can reach this machine can use the model; --api-key prevents that]")
        template = hosted.llm.template
        if trouble := trouble_with_calls(template.for_tools, template.output_format(True)):
            note(f"[{trouble}]")
        served = Served(hosted.llm, name, hosted.sampling, hosted.max_tokens, note)
        run(listener, LocalServer(served, Access(api_key, origins)), hosts)
