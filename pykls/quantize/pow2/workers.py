"""Encodes the pieces of tensors on several threads, and hands them on in order."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

from pykls.quantize.pow2.encoder import ErrorSums, Shares, encode
from pykls.quantize.pow2.plan import Step
from pykls.quantize.pow2.source import check_resemblance

Cutter = Callable[[Step, range], Iterable[range]]

# More would only wait for the disk, with a piece each in memory.
_MOST_THREADS = 64


@dataclass(frozen=True)
class Encoded:
    step: Step
    data: bytearray
    squares: ErrorSums


def encode_in_order(
    steps: Iterable[Step], cut: Cutter, threads: int
) -> Generator[Encoded, None, None]:
    threads = min(threads, _MOST_THREADS)
    pool = ThreadPoolExecutor(threads)
    pending: deque[Future[Encoded]] = deque()
    try:
        for step in steps:
            for job in _jobs(step, cut):
                pending.append(pool.submit(job))
                if len(pending) > 2 * threads:
                    yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def _jobs(step: Step, cut: Cutter) -> Iterator[Callable[[], Encoded]]:
    def run(span: range, shares: Shares | None) -> Encoded:
        return Encoded(step, *encode(step.ref, step.source, span, step.new_type, shares))

    tensor = step.ref.tensor
    # Each expert has an importance of its own.
    matrices = tensor.matrices if step.importance else 1
    size = tensor.elements // matrices
    for index in range(matrices):
        shares = step.importance.of_matrix(index, tensor.shape[0]) if step.importance else None
        for span in cut(step, range(index * size, (index + 1) * size)):
            yield partial(run, span, shares)


def add_up(step: Step, squares: Iterable[ErrorSums]) -> ErrorSums:
    """Over a tensor. This is where a source's weights turn out to be another model's."""
    total = sum(squares, ErrorSums())
    if step.source:
        check_resemblance(step.ref, step.source, total)
    return total
