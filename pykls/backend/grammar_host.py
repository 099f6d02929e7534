"""Grammars run in a child process, where one that hangs or eats memory can be ended."""

import itertools
import math
import os
import pickle
import subprocess
import threading
import time
import weakref
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from pykls.backend.children import child_command

MAX_SECONDS = 5.0
MAX_BYTES = 2 * 2**30
# A grammar may save up time, to MAX_SECONDS. So a slow one cannot hold others up for long.
_SECONDS_A_TOKEN = 0.5
_PATIENCE = 0.25  # seconds, for which a call waits behind another's
_SPARES = 3
# It needs no GPU and no threads, whose stacks would count against its memory.
_VARIABLES = {"CUDA_VISIBLE_DEVICES": "", "OPENBLAS_NUM_THREADS": "1", "RUST_BACKTRACE": "0"}

Mask = NDArray[np.bool_]


@dataclass(frozen=True)
class GrammarSource:
    text: str
    root: str | None = "root"  # of GBNF, or None for a JSON schema

    @property
    def is_schema(self) -> bool:
        return self.root is None


class OverLimitError(ValueError):
    pass


class GrammarHost:
    """One model's child. It starts when it is first needed, and anew after it has died."""

    def __init__(self, path: Path, file: BinaryIO | None = None, spares: int = _SPARES) -> None:
        self._path, self._spares = path, spares
        self._file = file or path.open("rb")  # another may take its name before the child starts
        if not file:
            weakref.finalize(self, self._file.close)
        self._lock = threading.RLock()
        self._child: subprocess.Popen[bytes] | None = None
        self._owner = os.getpid()
        self._is_closed, self._working_since = False, math.inf
        self._spare: GrammarHost | None = None
        self.unused: list[int] = []  # keys of matchers, which the child may forget

    @property
    def n_slow(self) -> int:
        """Children that are taking long over a call."""
        is_slow = time.monotonic() - self._working_since > _PATIENCE
        return is_slow + (self._spare.n_slow if self._spare else 0)

    def available(self) -> "GrammarHost":
        """This one, or one with another child while a slow grammar holds this one."""
        while not self._lock.acquire(timeout=_PATIENCE):
            if self._working_since < math.inf and self._spares and not self._is_closed:
                self._spare = self._spare or GrammarHost(self._path, self._file, self._spares - 1)
                return self._spare.available()
        self._lock.release()
        return self

    def call(self, name: str, *arguments: Any, seconds: float = math.inf) -> tuple[Any, float]:
        """The result of the worker's method, and the time that it took."""
        return self.available().call_here(name, arguments, seconds)

    def call_here(self, name: str, arguments: tuple[Any, ...], seconds: float) -> tuple[Any, float]:
        with self._lock:
            try:
                if self._child is None or self._owner != os.getpid() or self._child.poll():
                    self._start()
                if name != "check_conversion":  # set-up is no grammar's fault
                    self._exchange("prepare", (arguments[0].is_schema,), None, once=True)
                began = self._working_since = time.monotonic()
                result = self._exchange(name, arguments, min(seconds, MAX_SECONDS))
            except BaseException as error:
                if type(error) is not ValueError:  # else it has answered, and is sound
                    self._kill()
                raise
            finally:
                self._working_since = math.inf
            return result, time.monotonic() - began

    def _start(self) -> None:
        if self._is_closed:
            raise RuntimeError("the model is closed")
        self._kill()
        self._owner, self._prepared = os.getpid(), set[Any]()
        own = self._file.fileno()
        is_same = self._path.exists() and os.path.samestat(os.fstat(own), self._path.stat())
        self._child = child = subprocess.Popen(
            child_command("grammar_worker"),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | _VARIABLES,
            pass_fds=() if is_same else [own],
            start_new_session=True,  # Ctrl-C is for its parent, as is the next line on Windows
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )
        self._ending = weakref.finalize(self, _end, child, self._owner)
        self._exchange("load", (self._path if is_same else Path(f"/dev/fd/{own}"),), None)

    def _exchange(
        self, name: str, arguments: tuple[Any, ...], seconds: float | None, once: bool = False
    ) -> Any:
        child: Any = self._child
        if once and (name, arguments) in self._prepared:
            return None
        unused = [self.unused.pop() for _ in range(len(self.unused))]
        try:
            pickle.dump((name, arguments, seconds, unused), child.stdin)
            child.stdin.flush()
            is_done, result = pickle.load(child.stdout)
        except (OSError, EOFError, pickle.UnpicklingError):
            raise self._cause_of_death(child.wait(), seconds) from None
        if not is_done:
            raise ValueError(result)
        if once:
            self._prepared.add((name, arguments))
        return result

    def _cause_of_death(self, status: int, seconds: float | None) -> Exception:
        if self._is_closed:
            return RuntimeError("the model is closed")
        if seconds is None:
            return RuntimeError(f"the process for grammars could not start (status {status})")
        limit = f"{MAX_SECONDS:g} seconds" if status == 1 else f"{MAX_BYTES >> 30} GiB of memory"
        return OverLimitError(
            f"the grammar or schema needs more than {limit}; "
            "it may be ambiguous, left-recursive or too large"
        )

    def _kill(self) -> None:
        if self._child:
            self._child = None
            self._ending()

    def close(self) -> None:
        """Also ends a call that another thread is waiting for."""
        self._is_closed = True
        if (child := self._child) and self._owner == os.getpid():
            child.kill()
        if self._spare:
            self._spare.close()
        with self._lock:
            self._kill()
        self._file.close()


def _end(child: "subprocess.Popen[bytes]", owner: int) -> None:
    if owner == os.getpid():  # a fork leaves its parent's child alone
        child.kill()
        with suppress(OSError), child:
            pass


class Matcher:
    """Says which tokens a grammar allows after others. Similar questions in a row are cheap."""

    _keys = itertools.count()

    def __init__(self, host: GrammarHost, source: GrammarSource, end_tokens: Sequence[int]) -> None:
        self._host, self._source, self._end_tokens = host, source, end_tokens
        self._key = next(self._keys)
        self._told: list[int] | None = None
        self._seconds = MAX_SECONDS
        weakref.finalize(self, host.unused.append, self._key)

    def allowed(self, tokens: list[int]) -> Mask:
        n_tokens, bits, may_end = self._ask("allowed", tokens)
        mask = np.unpackbits(np.frombuffer(bits, np.uint8), count=n_tokens, bitorder="little")
        mask[self._end_tokens] = may_end
        return mask.view(np.bool_)

    def allowed_among(
        self, tokens: list[int], trial: list[int], candidates: list[int]
    ) -> tuple[list[int], bool] | None:
        """And whether the text may end there. None if it rules out `trial`, after the tokens."""
        return self._ask("allowed_among", tokens, trial, candidates)  # type: ignore[no-any-return]

    def _ask(self, name: str, tokens: list[int], *others: Any) -> Any:
        told, self._told = self._told or [], None
        if (host := self._host.available()) is not self._host:
            self._host, told = host, []
            weakref.finalize(self, host.unused.append, self._key)
        kept = len(told)
        if tokens[:kept] != told:
            pairs = zip(told, tokens, strict=False)
            kept = next((at for at, (old, new) in enumerate(pairs) if old != new), len(tokens))
        # Only a child that has just started has to be sent everything.
        for start in (kept, 0):
            source = self._source if not start else GrammarSource("", self._source.root)
            seconds = self._seconds if start else MAX_SECONDS
            arguments = (source, self._key, start, tokens[start:], *others)
            (is_known, result), spent = host.call_here(name, arguments, seconds)
            if is_known:
                break
        self._seconds = min(max(self._seconds - spent, 0) + _SECONDS_A_TOKEN, MAX_SECONDS)
        self._told = list(tokens)
        return result
