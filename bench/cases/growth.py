"""Time and memory at ten times the size."""

import tempfile
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import nn

import torchhooks as th
from measure import peak, seconds

wide = nn.Sequential(nn.Linear(32, 512), nn.ReLU(), nn.Linear(512, 512))
table = np.random.default_rng(0).normal(size=(100_000, 32))


def to_store(rows: int) -> Callable[[], Any]:
    def job() -> None:
        with tempfile.TemporaryDirectory() as folder:
            th.extract_activations(wide, table[:rows], "2", path=folder)

    return job


def recorded(batches: int) -> Callable[[], Any]:
    def job() -> None:
        with th.Recorder(wide, "2", reduction="var") as recorder, torch.no_grad():
            for _ in range(batches):
                wide(torch.ones(32, 32))
        assert recorder.samples == {"2": 32 * batches}

    return job


def deep(modules: int) -> nn.Module:
    return nn.Sequential(
        *(nn.Sequential(*(nn.Linear(8, 8) for _ in range(9))) for _ in range(modules // 10))
    )


def hooked(modules: int) -> Callable[[], Any]:
    model = deep(modules)

    def job() -> None:
        with th.hook_outputs(model, layers="**") as hooks:
            th.run_model(model, torch.ones(1, 8))
        assert len(th.activations(hooks)) == modules

    return job


def on_deep(function: Any) -> Callable[[int], Callable[[], Any]]:
    return lambda modules: lambda model=deep(modules): function(model)  # noqa: B008


CASES = {
    "rows to a store (2 kB each)": (10_000, to_store),
    "rows in memory (2 kB each)": (
        10_000,
        lambda n: lambda: th.extract_activations(wide, table[:n], "2"),
    ),
    "batches into a reduction": (300, recorded),
    "modules, all hooked and read": (500, hooked),
    "modules in `layer_info`": (500, on_deep(th.layer_info)),
    "modules extracted": (
        500,
        on_deep(lambda model: th.extract_activations(model, torch.ones(9, 8), "**")),
    ),
}

print(
    "\n| Growth | size | s | s at 10x | ratio | peak MB | peak MB at 10x |\n"
    "|---|--:|--:|--:|--:|--:|--:|"
)
for title, (size, make) in CASES.items():
    jobs, times = [make(size), make(10 * size)], np.zeros((3, 2))
    jobs[0]()
    peaks = [peak(job) for job in jobs]
    for turn, which in np.ndindex(3, 2):
        times[turn, which] = seconds(jobs[which])
    small, large = np.median(times, 0)
    cells = f"{small:.2f} | {large:.2f} | {large / small:.1f} | {peaks[0]:.0f} | {peaks[1]:.0f}"
    print(f"| {title} | {size:,} | {cells} |", flush=True)
