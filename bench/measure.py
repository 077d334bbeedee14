"""Timing contenders in turn, so that a slow moment of the machine hits them all."""

import ctypes
import gc
import re
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np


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


def peak(job: Callable[[], object]) -> float:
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


def compare(title: str, jobs: dict[str, Callable[[], object]], rounds: int = 15) -> None:
    for job in jobs.values():
        job()
    peaks = {name: peak(job) for name, job in jobs.items()}
    times: dict[str, list[float]] = {name: [] for name in jobs}
    order = np.random.default_rng(0)
    for _ in range(rounds + 1):
        for name in order.permutation(list(jobs)):
            start = time.perf_counter()
            jobs[name]()
            times[name].append(time.perf_counter() - start)
    report(title, {name: own[1:] for name, own in times.items()}, peaks)
