"""Who may use the server."""

import hmac
import re
from collections.abc import Sequence
from dataclasses import dataclass

from starlette.requests import Request

from pykls.server.errors import ApiError

_LOOPBACK_PAGE = r"https?://(localhost|127\.0\.0\.1|\[::1\])(:\d+)?"


@dataclass(frozen=True)
class Access:
    api_key: str | None = None
    origins: Sequence[str] = ()  # of web pages, beside those on this machine

    @property
    def origin_pattern(self) -> str:
        others = (".*" if each == "*" else re.escape(each.rstrip("/")) for each in self.origins)
        return "|".join([_LOOPBACK_PAGE, *others])

    def check(self, request: Request) -> None:
        # Any page that the user visits could otherwise post to their loopback.
        origin = request.headers.get("origin")
        if origin is not None and not re.fullmatch(self.origin_pattern, origin):
            raise ApiError(403, f"pages from {origin} need a server started with --cors-origin")
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        is_right = hmac.compare_digest(key.encode("latin-1"), (self.api_key or "").encode())
        if self.api_key and not (scheme.lower() == "bearer" and is_right):
            raise ApiError(401, "the API key is missing or wrong", "invalid_api_key")
