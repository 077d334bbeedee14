"""How often intervals cover the truth, and equally good layers differ, in 500 simulated studies."""

import sys
from functools import partial
from pathlib import Path

import numpy as np

import torchhooks as th

sys.path.append(str(Path(__file__).parents[2] / "tests" / "python"))
import simulations

RUNS, RESAMPLES = 500, 300


def report(title: str, study: partial) -> None:
    th.set_seed(0)
    random = np.random.default_rng(1)
    *covered, _, differed = np.mean([study(random, bootstrap=RESAMPLES) for _ in range(RUNS)], 0)
    print(f"| {title} | {f'{covered[0]:.1%}' if covered else ''} | {differed:.1%} |", flush=True)


print(f"\n| {RUNS} studies | 95% interval covers | layers differ |\n|---|--:|--:|")
for rows, subjects, noise in ((30, 12, 0.7), (20, 5, 0.7), (60, 4, 0.3), (30, 12, 30)):
    truth = simulations.true_similarity(noise, 4000)
    sizes = {"truth": truth, "rows": rows, "subjects": subjects, "noise": noise}
    title = f"{subjects} subjects, {rows} rows, true similarity {truth:.2f}"
    report(title, partial(simulations.subjects_study, **sizes))
for method in ("cka", "rsa"):
    report(f"{method.upper()}, 40 rows", partial(simulations.layers_study, method=method, rows=40))
for title, options in {
    "numbers, 100 rows": {"rows": 100},
    "numbers, 100 rows of 200 features": {"rows": 100, "width": 200},
    "numbers, 30 groups of 4 rows": {"rows": 120, "group_size": 4},
    "classes, 100 rows": {"rows": 100, "classes": True},
    "numbers, 100 rows, both layers at chance": {"rows": 100, "noise": 100},
    "classes, 100 rows, both layers at chance": {"rows": 100, "noise": 100, "classes": True},
}.items():
    report(f"Probes of {title}", partial(simulations.probes_study, **{"noise": 0.7} | options))
