from contextlib import ExitStack

import pytest

from tests.helpers.mock_servers import MockServer, proxy_before
from tools.dev.proxies import stand_in


@pytest.fixture
def behind_proxy():
    """Starts a handler, and gives the URL and the log of a proxy in front of it."""
    with ExitStack() as stack:

        def start(handler, path=""):
            return stack.enter_context(proxy_before(stack.enter_context(stand_in(handler)) + path))

        yield start


@pytest.fixture
def guarded(behind_proxy):
    """Gives the proxy's URL and the mock server, which holds the proxy's log too."""

    def start(model, route="", kind="llama", **abilities):
        server = MockServer("ollama" if route.startswith("/api/") else kind, model, **abilities)
        url, server.log = behind_proxy(server.respond)
        return url, server

    return start
