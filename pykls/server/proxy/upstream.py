"""The one server that the proxy talks to."""

import json
import os
import re
from collections.abc import AsyncIterator, Mapping
from functools import cached_property
from http import HTTPStatus
from typing import Any, NamedTuple

import aiohttp
from multidict import CIMultiDict
from yarl import URL

from pykls.server.app import MAX_HEADER_BYTES, is_loopback
from pykls.server.dialects.framing import MAX_FRAME_BYTES, FrameSplitter, Json
from pykls.server.errors import ApiError

FAILURES = (aiohttp.ClientError, OSError)

_CONNECT_SECONDS = 10
_HOP_BY_HOP = {
    *("connection", "keep-alive", "proxy-authenticate", "proxy-authorization", "proxy-connection"),
    *("te", "trailer", "transfer-encoding", "upgrade", "expect"),
}
# The server's checks must see these, whatever the Connection header says.
_CHECKED = {"host", "origin"}
# People paste what their client had as its address.
_BELOW_ROOT = re.compile(r"(/v1(/(chat/completions|completions|messages|responses))?|/api/chat)$")


def parse_root(text: str) -> URL:
    """Errors do not quote it, since it may hold a key."""
    try:
        url = URL(text if "://" in text else f"http://{text}")
        is_http = url.scheme in ("http", "https") and url.host and url.port
    except ValueError:
        is_http = False
    if not is_http or any(map(str.isspace, text)):
        raise ValueError("URL must be a server's root, such as http://127.0.0.1:11434")
    if url.user or url.password or url.query_string or url.fragment:
        raise ValueError("URL may have no user, password, query or fragment; clients send the key")
    return url.with_path(_BELOW_ROOT.sub("", url.raw_path.rstrip("/")), encoded=True)


def end_to_end(headers: Mapping[str, str]) -> CIMultiDict[str]:
    named = {each.strip().lower() for each in headers.get("Connection", "").split(",")}
    dropped = _HOP_BY_HOP | (named - _CHECKED)
    return CIMultiDict((k, v) for k, v in headers.items() if k.lower() not in dropped)


def cause_of(error: BaseException) -> str:
    """aiohttp's own messages can quote the URL's query and the headers."""
    if isinstance(error, aiohttp.ClientSSLError):
        return "its TLS handshake or certificate failed"
    if isinstance(error, aiohttp.ServerTimeoutError):
        return f"no connection in {_CONNECT_SECONDS} seconds"
    if isinstance(error, aiohttp.ClientConnectorDNSError):
        return "its name was not found"
    if isinstance(getattr(error, "os_error", None), ConnectionRefusedError):
        return "Connection refused"  # whose errno on Windows says "Invalid argument"
    if isinstance(error, OSError) and error.errno:
        return os.strerror(error.errno)
    if isinstance(error, aiohttp.ClientResponseError):
        return "its reply is not HTTP"
    return "it closed the connection"


class Caller(NamedTuple):
    """What every request on a client's behalf carries, and so its credentials."""

    headers: Mapping[str, str]
    query: str = ""  # with its question mark


class _NoWebSocket(Exception):
    def __init__(self, response: aiohttp.ClientResponse) -> None:
        self.response = response


async def _stop_unless_upgraded(
    request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
) -> aiohttp.ClientResponse:
    """aiohttp would follow a handshake's redirect, and drop the body of its refusal."""
    response = await send(request)
    if "Upgrade" in request.headers and response.status != HTTPStatus.SWITCHING_PROTOCOLS:
        raise _NoWebSocket(response)
    return response


class Upstream:
    def __init__(self, root: URL) -> None:
        self.root = str(root).rstrip("/")
        self.is_llama_server = False  # by its latest answer
        self._has_prefix = root.raw_path != "/"
        self._is_remote = not is_loopback(root.host)
        # A server may close an idle connection just as we use it. Only TLS is worth that risk.
        self._reuse: Json = (
            {"keepalive_timeout": 2} if root.scheme == "https" else {"force_close": True}
        )

    @cached_property
    def _session(self) -> aiohttp.ClientSession:
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, **self._reuse),
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=_CONNECT_SECONDS),
            cookie_jar=aiohttp.DummyCookieJar(),  # one client's cookies are not another's
            skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
            auto_decompress=False,
            middlewares=[_stop_unless_upgraded],
            max_field_size=MAX_HEADER_BYTES,
        )

    async def close(self) -> None:
        await self._session.close()

    def headers_for(self, given: Mapping[str, str]) -> CIMultiDict[str]:
        """The client's Host goes on, so that a server's check against DNS rebinding still works."""
        headers = end_to_end(given)
        name = headers.get("Host", "").rsplit(":", 1)[0].strip("[]")
        if self._is_remote and is_loopback(name):
            del headers["Host"]  # no page can rebind that name, and a virtual host needs its own
        return headers

    def url(self, target: str) -> URL:
        segments = URL.build(path=target.partition("?")[0], encoded=True).path.split("/")
        if not target.startswith("/") or (self._has_prefix and ".." in segments):
            raise ApiError(400, "the path must lie under the server's root")
        return URL(self.root + target, encoded=True)

    async def send(
        self, method: str, target: str, headers: Mapping[str, str], data: Any = None
    ) -> aiohttp.ClientResponse:
        try:
            response = await self._session.request(
                method, self.url(target), headers=headers, data=data, allow_redirects=False
            )
        except FAILURES as error:
            raise self._no_answer(error) from None
        self.is_llama_server = response.headers.get("Server") == "llama.cpp"
        return response

    async def web_socket(
        self, target: str, headers: Mapping[str, str], protocols: list[str]
    ) -> aiohttp.ClientWebSocketResponse | aiohttp.ClientResponse:
        """Or the answer that the server gave instead."""
        try:
            return await self._session.ws_connect(
                self.url(target), headers=headers, protocols=protocols, max_msg_size=MAX_FRAME_BYTES
            )
        except _NoWebSocket as refusal:
            return refusal.response
        except FAILURES as error:
            raise self._no_answer(error) from None

    def _no_answer(self, error: Exception) -> ApiError:
        return ApiError(502, f"no answer from {self.root}: {cause_of(error)}")

    async def post(self, path: str, caller: Caller, body: Json | bytes) -> aiohttp.ClientResponse:
        """For an answer that we read ourselves."""
        plain = CIMultiDict(caller.headers)
        plain.popall("Content-Length", None)
        plain.popall("X-Conversation-Id", None)  # with which llama-server goes on after we leave
        plain["Accept-Encoding"] = "identity"
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        return await self.send("POST", path + caller.query, plain, data)

    async def frames(self, response: aiohttp.ClientResponse) -> AsyncIterator[list[bytes]]:
        """All that have arrived, each time."""
        splitter = FrameSplitter(response.content_type)
        try:
            while data := await response.content.readany():
                yield splitter.feed(data)
        except FAILURES as error:
            raise self.broke_off(cause_of(error)) from None
        except ValueError as error:
            raise self.broke_off(str(error)) from None
        yield splitter.finish()

    def broke_off(self, cause: str) -> ApiError:
        return ApiError(502, f"the answer from {self.root} broke off: {cause}")
