"""`check_attribution`: how fast a score falls as what each map ranks highest is deleted."""

from collections.abc import Mapping, Sized
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...inputs.batch import Batch
from ...inputs.choose import source_for
from ...run.loop import Loop
from ...run.score import Score
from ...run.targets import Target
from ...utils.errors import ArgumentError, check_count, listing, warn
from ...utils.means import standard_errors
from ...utils.rows import KeyedRows
from ...utils.types import ArrayLike, Input, Model
from ...values.results import Table
from .baselines import Baseline, from_plain
from .choose_subjects import Chooser, learner_table
from .explaining import Explaining, Numbers
from .groups import Grouping
from .rankings import RankedMap, random_ranks, shared_groups, units_of
from .subject import Subject

RANDOM, _MOST_STEPS = "random", 1000


class Deletion(NamedTuple):
    """One point of a deletion curve, as `check_attribution` lists it.

    Attributes:
        map: The name of the map, or "random".
        row: The row's index in the input, from 0.
        fraction: The share of the row that is replaced by the baseline.
        score: The row's score then.
        name: The row's name, or None.
    """

    map: str
    row: int
    fraction: float
    score: float
    name: str | None


class _Deleting(Explaining):
    """The job that scores each row at each fraction, in the order of each map."""

    maps: dict[str, RankedMap]
    grouping: Grouping | None
    steps: int
    seed: int
    curves: KeyedRows[str]

    def numbers(self, batch: Batch, subjects: list[Subject], scores: Tensor) -> Numbers:
        scorer, rows = self.scorer(batch, subjects), list(batch.rows)
        by, maps = self.grouping, list(self.maps.values())
        groups = [by.of(batch, s).of_cell if by else shared_groups(s, rows, maps) for s in subjects]
        units = units_of(subjects, groups)
        ranks = {name: own.ranks(subjects, rows, units) for name, own in self.maps.items()}
        ranks[RANDOM] = random_ranks(units, rows, self.seed)
        counts = (units.amax(1).double()[:, None] + 1) * torch.arange(self.steps + 1) / self.steps
        counts = (counts + 0.5).long().to(scorer.device)
        sizes = [subject.differs()[0].numel() for subject in subjects]
        curves = {}
        for name, own in ranks.items():
            own, found = own.to(scorer.device), []
            for picks, steps in scorer.pairs(scorer.rows, self.steps):
                removed = (own[picks] >= 0) & (own[picks] < counts[picks, steps + 1, None])
                found.append(scorer.without(subjects, picks, removed.split(sizes, 1)))
            curves[name] = torch.cat([scores[:, None], torch.cat(found).view(len(rows), -1)], 1)
        return curves

    def file(self, batch: Batch, subjects: list[Subject], scores: Tensor, numbers: Numbers) -> None:
        self.curves.write(batch.rows, numbers)


def _baseline_of(maps: dict[str, RankedMap]) -> tuple[Input | None, Input | None]:
    """Return the `baseline` and the `background` of the first map that has one."""
    for name, own in maps.items():
        if own.label("baseline") is not None:
            if (given := own.label("given")) is None:
                raise ArgumentError(f"Map '{name}' does not hold its baseline. Give `baseline`.")
            baseline = from_plain(given.get("baseline"))
            is_by_row = isinstance(baseline, Sized) and len(baseline) == own.size > 1
            if is_by_row and own.rows != list(range(own.size)):
                raise ArgumentError(f"Map '{name}' has its rows in another order. Give `baseline`.")
            return baseline, from_plain(given.get("background"))
    return None, None


def _areas(curves: dict[str, Tensor]) -> Table[dict[str, Any]]:
    areas = {
        name: torch.trapezoid(own.double(), dx=1 / (own.shape[1] - 1))
        for name, own in curves.items()
    }
    lines = []
    for name, own in areas.items():
        both = torch.stack([own, areas[RANDOM] - own])
        errors = standard_errors(both.sum(1), both.square().sum(1), len(own)).tolist()
        area, gain = both.mean(1).tolist()
        lines.append(
            {"map": name, "area": area, "se": errors[0], "gain": gain, "gain_se": errors[1]}
        )
    return Table(lines)


def check_attribution(
    model: Model,
    x: Input,
    maps: Mapping[str, Any],
    target: Target | None = None,
    steps: int = 10,
    baseline: Input | None = None,
    background: Input | None = None,
    positions: ArrayLike | None = None,
    by: object = None,
    batch_size: int | None = None,
    progress: bool = False,
    row_names: list[str] | None = None,
) -> Table[Deletion]:
    """Delete more and more of each row in the order of each map, and follow the score.

    A map that has found what the score rests on makes it fall faster than a random order does. The
    largest signed values go first, and a pixel's channels go together.

    Args:
        model: A module or a fastai Learner.
        x: The input that the maps explain.
        maps: Results of `attribution` or `grad_cam`, or arrays of such shapes, by name.
        target: What is scored, as in `attribution`. By default, the classes of the first map that
            has any, or else each row's predicted class.
        steps: The number of steps from the whole row to none of it.
        baseline: What replaces the deleted parts, as in `attribution`. By default, the baseline or
            background of the first map that has one.
        background: Rows that each serve as the baseline in turn. The scores are their means.
        positions: Where the score is read, as in `attribution`.
        by: Groups to delete whole, as in `attribution`, which are ranked by their mean value. By
            default, any groups that all maps have.
        batch_size: The rows in each pass, which are altered copies of a few rows.
        progress: Whether to show a progress bar.
        row_names: A name for each row. By default, any names that `x` has.

    Returns:
        A table of `Deletion`. Its attribute `baseline` says in words what was put in. `areas` has
        the mean `area` under each map's curves, where lower is better, and its `gain` on the random
        order, each with a standard error over the rows.

    >>> curves = check_attribution(model, x, {"occlusion": attribution(model, x, 1, "occlusion")})
    >>> [line["map"] for line in curves.areas], curves.areas[0]["gain"] > 0
    (['occlusion', 'random'], True)
    """
    if not isinstance(maps, Mapping) or not maps or RANDOM in maps:
        raise ArgumentError("`maps` must hold one or more maps by name, and none called 'random'.")
    if (steps := check_count(steps, "steps")) > _MOST_STEPS:
        raise ArgumentError(f"`steps` can be at most {_MOST_STEPS:,}, not {steps:,}.")
    source, table = source_for(model, x, row_names), learner_table(model, x)
    columns = table.names if table else list(map(str, getattr(x, "columns", ()))) or None
    ranked = {name: RankedMap(name, own, source, columns) for name, own in maps.items()}
    if baseline is None and background is None:
        baseline, background = _baseline_of(ranked)
    if target is None:
        target = next(filter(None, (own.by_row("target") for own in ranked.values())), None)
    loop = Loop(source, None)
    reference = Baseline(baseline, model, x, loop, background)
    score = Score(target, model, source, positions)
    job = _Deleting(loop, Chooser(source, None, reference, False, table), score, batch_size)
    job.maps, job.steps, job.seed = ranked, steps, int(torch.randint(2**31, ()))
    job.grouping = None if by is None else Grouping(by, source, columns)
    job.curves = KeyedRows(source.size, None, "Check fewer rows at a time.")
    job.run_all(progress)

    curves = job.curves.result()
    scores = curves[RANDOM][:, 0]
    scored, dtype = score.described(len(scores)), source.placement.dtype
    tolerance = 2e-2 if dtype and dtype.itemsize < 4 else 1e-3
    # A class map of a single logit explains the class that is predicted.
    negatives = {
        name: own.by_row("negative") or [False] * len(scores) for name, own in ranked.items()
    }
    negative = next(iter(negatives.values()))
    curves = {n: own.where(~torch.tensor(negative)[:, None], -own) for n, own in curves.items()}
    if others := [
        name
        for name, own in ranked.items()
        if negatives[name] != negative or not own.explains(scores, scored, tolerance)
    ]:
        warn(
            "target",
            f"Map {listing(others)} explains another score than the one that is followed here. "
            "Give the `target`, `positions` and `x` that it was made with.",
        )
    lines = (
        Deletion(name, row, fraction, value, source.names[row] if source.names else None)
        for name, own in curves.items()
        for row, values in enumerate(own.tolist())
        for fraction, value in zip(np.linspace(0, 1, steps + 1).tolist(), values, strict=True)
    )
    words = "; ".join(dict.fromkeys(reference.words.values()))
    return Table(lines, Deletion, baseline=words, label=scored.labels, areas=_areas(curves))
