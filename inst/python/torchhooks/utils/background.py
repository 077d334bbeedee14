"""Work beside the model's own: preparing what comes next, and writing what is done.

A row's error is raised at its turn, and a write under way is finished whatever stops the run. These
are threads and not processes, since R cannot be forked safely.
"""

import os
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import copy_context
from typing import Any, TypeVar

import torch

from .nested import tensors

T = TypeVar("T")

_MOST_THREADS = 16
_AHEAD_BYTES = 256_000_000
_starting = threading.Lock()


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, _MOST_THREADS)


def _limit_to_one_core_each(pool: ThreadPoolExecutor, count: int) -> None:
    """Limit each of the pool's `count` threads to one core.

    Otherwise each would get an OpenMP team of its own, which spins while the model needs cores.
    torch's setting is for the calling thread and for all that start later, so a last thread, of no
    other use, sets it back.
    """
    barrier = threading.Barrier(count)

    def use_one_core() -> None:
        torch.get_num_threads()  # a thread's first use would overwrite the setting
        torch.set_num_threads(1)
        barrier.wait()

    with _starting, ThreadPoolExecutor(1) as resetter:
        former_count = torch.get_num_threads()
        try:
            for started in [pool.submit(use_one_core) for _ in range(count)]:
                started.result()
        finally:
            barrier.abort()
            resetter.submit(torch.set_num_threads, former_count).result()


@contextmanager
def _threads(count: int) -> Iterator[ThreadPoolExecutor]:
    """Yield a pool whose threads end with the block, as they may read the caller's memory."""
    pool = ThreadPoolExecutor(count, "torchhooks")
    try:
        if torch.backends.openmp.is_available():
            _limit_to_one_core_each(pool, count)
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)


@contextmanager
def ahead(
    make: Callable[[int], T], rows: Iterable[int], batch_size: int
) -> Iterator[Callable[[int], T]]:
    """Yield a function that returns a row, and starts to make the next rows in other threads.

    They make up to two batches, or as many rows as fit. A row's error is raised when that row is
    asked for.
    """
    cores, upcoming = usable_cores(), iter(rows)
    most = 2 * max(batch_size, cores)
    started: dict[int, Future[T]] = {}
    early: set[int] = set()  # asked for before their turn
    largest = 1

    def take(row: int) -> T:
        nonlocal largest
        if (future := started.pop(row, None)) is None:
            early.add(row)
        made = make(row) if future is None else future.result()
        largest = max(largest, sum(tensor.nbytes for tensor in tensors(made)))
        while len(started) < min(most, max(1, _AHEAD_BYTES // largest)):
            if (following := next(upcoming, None)) is None:
                break
            if following not in early:
                started[following] = pool.submit(copy_context().run, make, following)
            early.discard(following)
        return made

    with _threads(cores) as pool:
        yield take


@contextmanager
def behind() -> Iterator[Callable[[Callable[[], Any]], None]]:
    """Yield a function that starts a task, once the one before has ended or raised its error.

    The last task is finished however the block ends.
    """
    running: list[Future[Any]] = []

    def finish() -> None:
        while running:
            running.pop().result()

    def start(task: Callable[[], Any]) -> None:
        finish()
        running.append(pool.submit(copy_context().run, task))

    with _threads(1) as pool:
        try:
            yield start
        finally:
            finish()
