"""`pykls proxy`"""

import click

from pykls.cli.budget_flags import budget_flags
from pykls.cli.listening import listening_flags
from pykls.cli.terminal.printing import note
from pykls.guard.early_exit import Budget, ReasoningBudget
from pykls.guard.settings import SENSITIVITIES, Guard


@click.command()
@click.argument("url")
@listening_flags(8081)
@click.option(
    "--guard-sensitivity",
    type=click.FloatRange(*SENSITIVITIES),
    default=Guard.sensitivity,
    show_default=True,
    help="At 2 an alarm takes half the evidence, at 0.5 twice as much.",
)
@budget_flags
def proxy(
    url: str,
    host: str,
    port: int,
    hosts: tuple[str, ...],
    guard_sensitivity: float,
    reasoning_budget: Budget,
    reasoning_budget_message: str | None,
) -> None:
    """Guard the answers of llama-server, ollama or vLLM.

    URL is the server's root, with or without /v1. Every route is passed on, so a client only
    changes its port.
    """
    try:
        from pykls.server.app import bind, is_loopback, run, url_of
        from pykls.server.proxy.routes import Proxy
        from pykls.server.proxy.upstream import parse_root
    except ModuleNotFoundError as error:
        raise ImportError(f"the proxy needs {error.name}; install pykls[server]") from None

    root, guard = parse_root(url), Guard(sensitivity=guard_sensitivity)
    budget = ReasoningBudget.of(reasoning_budget, reasoning_budget_message)
    with bind(host, port) as listener:
        address, port = listener.getsockname()[:2]
        own_names = ("localhost", "127.0.0.1") if address in ("127.0.0.1", "0.0.0.0") else ()
        if root.port == port and root.host in (address, *own_names):
            raise ValueError(f"URL is the proxy's own address; give it another --port than {port}")
        if not is_loopback(address):
            note("[anyone who can reach this machine can use the server, unless it wants a key]")
        note(f"Guarding {str(root).rstrip('/')} at {url_of(listener)}", dim=False)
        run(listener, Proxy(root, guard, budget, note), hosts)
