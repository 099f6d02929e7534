"""Who may use the server."""

import hmac
import re
from collections.abc import Sequence
from dataclasses import dataclass

from aiohttp import web

from pykls.server.errors import ApiError

# Desktop apps have schemes of their own, which no web page can take.
_OWN_PAGE = re.compile(
    r"https?://(localhost|127\.0\.0\.1|\[::1\])(:\d+)?|(app|tauri|vscode-webview|vscode-file)://.*"
)


@dataclass(frozen=True)
class Access:
    api_key: str | None = None
    origins: Sequence[str] = ()  # of web pages, beside those on this machine

    def cors_headers(self, request: web.Request) -> dict[str, str]:
        """Refuses a foreign page, since any that the user visits can post to their loopback."""
        if (origin := request.headers.get("Origin")) is None:
            return {}
        is_named = {"*", origin} & {each.rstrip("/") for each in self.origins}
        if not (is_named or _OWN_PAGE.fullmatch(origin)):
            raise ApiError(403, f"pages from {origin} need a server started with --cors-origin")
        asked = request.headers.get("Access-Control-Request-Headers", "*")
        allowed = {"Origin": origin, "Headers": asked, "Methods": "GET, POST"}
        return {f"Access-Control-Allow-{k}": v for k, v in allowed.items()} | {"Vary": "Origin"}

    def key_of(self, request: web.Request) -> str:
        """Refuses a wrong one. Without a key of ours, it still tells clients apart."""
        scheme, _, token = request.headers.get("Authorization", "").partition(" ")
        given = token * (scheme.lower() == "bearer"), request.headers.get("X-Api-Key", "")
        if self.api_key and not any(
            hmac.compare_digest(each.encode(errors="surrogateescape"), self.api_key.encode())
            for each in given
        ):
            raise ApiError(401, "the API key is missing or wrong", "invalid_api_key")
        return self.api_key or given[0] or given[1]
