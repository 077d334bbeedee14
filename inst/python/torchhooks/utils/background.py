"""Work beside the model's own: preparing what comes next, and writing what is done."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import copy_context
from typing import Any, Generic, TypeVar

import torch

from .nested import tensors

T = TypeVar("T")

_MOST_THREADS, _AHEAD_BYTES = 16, 256_000_000
_starting = threading.Lock()


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, _MOST_THREADS)


def _without_teams(pool: ThreadPoolExecutor, count: int) -> None:
    """Or each thread would get an OpenMP team of its own, which spins while the model needs cores.

    torch's setting is for the calling thread and for all that start later, so a last thread, of
    no other use, sets it back.
    """
    everyone = threading.Barrier(count)

    def alone() -> None:
        torch.get_num_threads()  # a thread's first use would overwrite the setting
        torch.set_num_threads(1)
        everyone.wait()

    with _starting, ThreadPoolExecutor(1) as last:
        before = torch.get_num_threads()
        try:
            for started in [pool.submit(alone) for _ in range(count)]:
                started.result()
        finally:
            everyone.abort()
            last.submit(torch.set_num_threads, before).result()


@contextmanager
def _threads(count: int) -> Iterator[ThreadPoolExecutor]:
    """None outlives the block, as they may read memory that belongs to the caller."""
    pool = ThreadPoolExecutor(count, "torchhooks")
    try:
        if torch.backends.openmp.is_available():
            _without_teams(pool, count)
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)


class Ahead(Generic[T]):
    """Makes rows before they are asked for. A row's error is raised when it is asked for."""

    def __init__(
        self, make: Callable[[int], T], rows: Iterable[int], most: int, pool: ThreadPoolExecutor
    ) -> None:
        self._make, self._upcoming, self._most, self._pool = make, iter(rows), most, pool
        self._started: dict[int, Future[T]] = {}
        self._early: set[int] = set()  # asked for before their turn
        self._largest = 1

    def __call__(self, row: int) -> T:
        if (started := self._started.pop(row, None)) is None:
            self._early.add(row)
        made = self._make(row) if started is None else started.result()
        self._largest = max(self._largest, sum(tensor.nbytes for tensor in tensors(made)))
        while len(self._started) < min(self._most, max(1, _AHEAD_BYTES // self._largest)):
            if (following := next(self._upcoming, None)) is None:
                break
            if following not in self._early:
                context = copy_context()
                self._started[following] = self._pool.submit(context.run, self._make, following)
            self._early.discard(following)
        return made


@contextmanager
def ahead(make: Callable[[int], T], rows: Iterable[int], batch_size: int) -> Iterator[Ahead[T]]:
    """Up to two batches, or as many rows as fit."""
    cores = usable_cores()
    with _threads(cores) as pool:
        yield Ahead(make, rows, 2 * max(batch_size, cores), pool)


@contextmanager
def behind() -> Iterator[Callable[[Callable[[], Any]], None]]:
    """Gives a function that starts a task, once the one before has ended or raised its error.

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
