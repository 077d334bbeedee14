"""Timing contenders in turn, so that a slow moment of the machine hits them all."""

import ctypes
import gc
import os
import re
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np
import torch

Job = Callable[[], object]

DEVICE = os.environ.get("DEVICE", "cpu")


def memory(field: str) -> float:
    """In MB: "VmRSS" now, or "VmHWM" at its peak."""
    found = re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())
    assert found
    return int(found[1]) * 1024 / 1e6


def start_peak() -> float:
    """Hand free memory back to the system, forget the peak, and return what is in use."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    return memory("VmRSS")


def peak(job: Job) -> float:
    before = start_peak()
    job()
    return memory("VmHWM") - before


def report(title: str, times: dict[str, list[float]], peaks: dict[str, float]) -> None:
    """Ratios are to the first contender in the same round: the median and the quartiles."""
    print(f"\n| {title} | ms | ratio (quartiles) | peak MB |\n|---|--:|--:|--:|")
    base = np.array(next(iter(times.values())))
    for name, own in times.items():
        low, mid, high = np.quantile(np.array(own) / base, [0.25, 0.5, 0.75])
        cells = (
            f"{1000 * np.median(own):.1f} | {mid:.2f} ({low:.2f}-{high:.2f}) | {peaks[name]:.0f}"
        )
        print(f"| {name} | {cells} |", flush=True)


def seconds(job: Job) -> float:
    start = time.perf_counter()
    job()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def _in_turn(timers: dict[str, Callable[[], float]], rounds: int) -> dict[str, list[float]]:
    """Each round has a new order, and the first two only warm up."""
    times: dict[str, list[float]] = {name: [] for name in timers}
    order = np.random.default_rng(0)
    for _ in range(rounds + 2):
        for name in order.permutation(list(timers)):
            times[name].append(timers[name]())
    return {name: own[2:] for name, own in times.items()}


def compare(title: str, jobs: dict[str, Job], rounds: int = 15) -> None:
    times = _in_turn({name: partial(seconds, job) for name, job in jobs.items()}, rounds)
    report(title, times, {name: peak(job) for name, job in jobs.items()})


def compare_slow(
    title: str,
    jobs: dict[str, Job],
    check: Callable[..., None],
    rounds: int = 3,
    warm_up: bool = True,
) -> None:
    """For long jobs. `check` gets their results. The longest need no round to `warm_up`."""
    results = {name: job() for name, job in jobs.items() if warm_up}

    def run(name: str) -> None:
        results.setdefault(name, jobs[name]())

    times: dict[str, list[float]] = {name: [] for name in jobs}
    peaks, order = {}, np.random.default_rng(0)
    for _ in range(rounds):
        for name in order.permutation(list(jobs)):
            before = start_peak()
            times[name].append(seconds(partial(run, name)))
            peaks[name] = memory("VmHWM") - before
    check(*(results[name] for name in jobs))
    report(title, times, peaks)


_worker: dict[str, Any] = {}


def _set_up(make: Callable[[], Job]) -> None:
    _worker.update(job=make(), before=start_peak())


def _time_in_worker() -> float:
    elapsed = seconds(_worker["job"])
    time.sleep(0.02)  # until its threads stop spinning
    return elapsed


def _peak_in_worker() -> float:
    return memory("VmHWM") - _worker["before"]


def _ask(pool: ProcessPoolExecutor, question: Callable[[], float]) -> float:
    return pool.submit(question).result()


def compare_apart(title: str, makers: dict[str, Callable[[], Job]], rounds: int = 21) -> None:
    """With a process for each contender. In one heap, what one frees speeds up the next."""
    with ExitStack() as stack:
        pools = {
            name: stack.enter_context(
                ProcessPoolExecutor(1, get_context("spawn"), _set_up, (make,))
            )
            for name, make in makers.items()
        }
        times = _in_turn({n: partial(_ask, p, _time_in_worker) for n, p in pools.items()}, rounds)
        report(title, times, {name: _ask(pool, _peak_in_worker) for name, pool in pools.items()})
