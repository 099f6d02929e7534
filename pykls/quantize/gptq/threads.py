"""Two ways to use every core: one job on each, or all of them inside BLAS."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from typing import TypeVar

from threadpoolctl import ThreadpoolController  # type: ignore[import-untyped]

Item = TypeVar("Item")
Answer = TypeVar("Answer")


class Threads:
    def __init__(self, count: int) -> None:
        self.count = count
        self._pool = ThreadPoolExecutor(count)
        self._blas = ThreadpoolController().select(user_api="blas")
        self._limit = self._blas.limit(limits=1)

    def map(self, job: Callable[[Item], Answer], items: Iterable[Item]) -> list[Answer]:
        return list(self._pool.map(job, items))

    def in_blas(self) -> AbstractContextManager[object]:
        limit: AbstractContextManager[object] = self._blas.limit(limits=self.count)
        return limit

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)
        self._limit.restore_original_limits()
