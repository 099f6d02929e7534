"""Who is using a model: it stays loaded for them, and they take turns at its context."""

import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

# A stream that is read on within this time keeps its turn, and so its cache.
_LEASE_SECONDS = 1.0


class ModelLock:
    def __init__(self) -> None:
        self.is_closed = False
        self._changed = threading.Condition()
        self._users = 0
        self._free: Callable[[], None] | None = None
        self._thread: int | None = None  # whose turn it is
        self._queue: deque[object] = deque()
        self._lease: tuple[object, int, float] = (None, 0, 0.0)  # a stream, its thread, the end

    def close(self, free: Callable[[], None]) -> None:
        """Calls under way fail at their next token, and the last of them frees the model."""
        with self._changed:
            self.is_closed, self._free = True, free
            self._changed.notify_all()
            self._free_if_due()

    def _free_if_due(self) -> None:
        if self._free and not self._users:
            free, self._free = self._free, None
            free()

    def _check_open(self) -> None:
        if self.is_closed:
            raise ValueError("this Llama has been closed")

    @contextmanager
    def held(self) -> Iterator[None]:
        with self._changed:
            self._check_open()
            self._users += 1
        try:
            yield
        finally:
            with self._changed:
                self._users -= 1
                self._free_if_due()

    def turn(self, stream: object = None) -> AbstractContextManager[None]:
        if self._thread != (thread := threading.get_ident()):
            return self._new_turn(thread, stream)
        self._check_open()
        return nullcontext()

    @contextmanager
    def _new_turn(self, thread: int, stream: object) -> Iterator[None]:
        with self.held():
            try:
                self._wait(thread, stream)
                yield
            finally:
                with self._changed:
                    if self._thread == thread:
                        self._thread = None
                        self._lease = (stream, thread, time.monotonic() + _LEASE_SECONDS)
                    self._changed.notify_all()

    def _wait(self, thread: int, stream: object) -> None:
        with self._changed:
            self._queue.append(ticket := object())
            try:
                while True:
                    self._check_open()
                    holder, its_thread, end = self._lease
                    left = end - time.monotonic() if holder else 0
                    has_lease = holder is stream or its_thread == thread
                    is_next = has_lease if left > 0 else self._queue[0] is ticket
                    if self._thread is None and is_next:
                        self._thread = thread
                        return
                    self._changed.wait(left if left > 0 else None)
            finally:
                self._queue.remove(ticket)

    def in_turns(self, items: Iterator[Any]) -> Generator[Any, Any, None]:
        """Takes a turn for each item, so that a stream that nobody reads blocks nobody."""
        key, sent = object(), None
        try:
            while True:
                with self.turn(key):
                    try:
                        item = next(items) if sent is None else items.send(sent)  # type: ignore[attr-defined]
                    except StopIteration:
                        return
                sent = yield item
        finally:
            with self._changed:
                if self._lease[0] is key:
                    self._lease = (None, 0, 0.0)
                    self._changed.notify_all()
            if isinstance(items, Generator):
                items.close()
