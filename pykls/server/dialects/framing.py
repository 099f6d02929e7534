"""Streams of JSON: server-sent events, and ollama's one object a line."""

import json
import re
from typing import Any

Json = dict[str, Any]

EVENT_STREAM = "text/event-stream"
JSON_LINES = "application/x-ndjson"
DONE = b"data: [DONE]\n\n"
MAX_FRAME_BYTES = 64 * 2**20

_ENDS = {EVENT_STREAM: re.compile(rb"\n\r?\n"), JSON_LINES: re.compile(rb"\n")}


def sse(event: Json, name: str | None = None) -> bytes:
    head = f"event: {name}\n" if name else ""
    return f"{head}data: {json.dumps(event, default=float)}\n\n".encode()


def event_in(frame: bytes) -> Json | None:
    """None for a comment, for [DONE], and for anything else that is no JSON object."""
    if frame.startswith(b"data: {") and frame.count(b"\n") == 2:
        frame = frame[len(b"data: ") :]
    elif not frame.startswith(b"{"):
        fields = (line.partition(b":") for line in frame.splitlines())
        frame = b"\n".join(value for name, _, value in fields if name == b"data")
    try:
        event = json.loads(frame.decode(errors="replace"))
    except (ValueError, RecursionError):
        return None
    return event if isinstance(event, dict) else None


class FrameSplitter:
    """Cuts a stream into frames, each with the bytes that end it."""

    def __init__(self, media_type: str) -> None:
        self._end = _ENDS[media_type]
        self._rest = bytearray()

    def feed(self, data: bytes) -> list[bytes]:
        rest, frames, start = self._rest, [], 0
        searched = max(len(rest) - 2, 0)
        rest += data
        while end := self._end.search(rest, max(start, searched)):
            frames.append(bytes(rest[start : end.end()]))
            start = end.end()
        del rest[:start]
        if len(rest) > MAX_FRAME_BYTES:
            raise ValueError(f"an event is over the limit of {MAX_FRAME_BYTES >> 20} MiB")
        return frames

    def finish(self) -> list[bytes]:
        """A last frame that is whole, but for its ending."""
        last = bytes(self._rest)
        return [last] if event_in(last) or last.strip() == DONE.strip() else []
