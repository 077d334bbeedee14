"""The signs of a network in trouble, read from its layers' statistics."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from statistics import median
from typing import NamedTuple

from ...utils.errors import position

DEAD_SHARE = 0.98
SATURATED_SLOPE = 0.2  # as a share of the function's steepest
VANISHING_SIZE, EXPLODING_SIZE = 1e-3, 1e3
EXPLODING_GROWTH = 100
VANISHING_GRADIENT, EXPLODING_GRADIENT = 1e-6, 1e4  # the first is a share of the largest norm
_RECENT_STEPS = 5

Slopes = Mapping[tuple[int, str], float]  # by step and layer


@dataclass(slots=True)
class StatsRow:
    """The statistics of one layer call at one step.

    Attributes:
        step: The number of the step, from 0.
        layer: The address of the call.
        mean: The mean of its values.
        sd: Their standard deviation, or NaN if there is only one value.
        near_zero: The share of the values that are near zero.
        nonfinite: The number of NaN and infinite values.
        grad_norm: The norm of the gradient at the layer, or None if none was recorded.
        hist: The count in each bin of the hook's `hist_edges`, or None without `hist`.
        ended: The call's place in the order in which the recorded calls ended.
    """

    step: int
    layer: str
    mean: float
    sd: float
    near_zero: float
    nonfinite: float
    grad_norm: float | None = None
    hist: list[float] | None = None
    ended: int = field(default=0, repr=False)

    @property
    def size(self) -> float:
        """Return the approximate root mean square of the values."""
        return math.hypot(self.mean, 0 if math.isnan(self.sd) else self.sd)


class Finding(NamedTuple):
    """A problem that a layer's statistics point to.

    Attributes:
        layer: The address of the layer's call.
        problem: "nonfinite", "dead", "saturated", "exploding" or "vanishing".
        step: The step, from 0, since which the problem has held. For a problem with the gradient,
            it is the latest step.
        detail: A sentence with the numbers behind the finding.
    """

    layer: str
    problem: str
    step: int
    detail: str


def _since(rows: list[StatsRow], holds: list[bool]) -> int:
    """Return the step at which the latest unbroken run of a condition began."""
    start = max(i for i, flag in enumerate(holds) if flag)
    while start and holds[start - 1]:
        start -= 1
    return rows[start].step


def relative_slope(function: str, row: StatsRow, count: int) -> float:
    """Return the mean slope of "tanh" or "sigmoid" at `count` outputs, as a share of its steepest.

    The slopes are 1 - y^2 and y - y^2, so the outputs' moments give their mean exactly.
    """
    square = row.mean**2 + (row.sd**2 * (count - 1) / count if count > 1 else 0)
    return max(1 - square if function == "tanh" else 4 * (row.mean - square), 0)


def _saturation_finding(layer: str, rows: list[StatsRow], slopes: Slopes) -> Finding | None:
    own = [slopes.get((row.step, layer), 1) for row in rows]
    if (slope := median(own[-_RECENT_STEPS:])) >= SATURATED_SLOPE:
        return None
    since = _since(rows, [each < SATURATED_SLOPE for each in own])
    detail = f"Its outputs lie near its limits, where its slope is {slope:.1%} of its steepest."
    return Finding(layer, "saturated", since, detail)


def _activation_finding(layer: str, rows: list[StatsRow], signed: bool) -> Finding | None:
    recent = rows[-_RECENT_STEPS:]
    size = median(row.size for row in recent)
    share = median(row.near_zero for row in recent)
    limit = min(EXPLODING_SIZE, EXPLODING_GROWTH * max(rows[0].size, 1))
    if rows[-1].size > limit:
        since = _since(rows, [row.size > limit for row in rows])
        detail = f"Its typical size is {rows[-1].size:.3g}, from {rows[0].size:.3g} at first."
        return Finding(layer, "exploding", since, detail)
    if 0 < size < VANISHING_SIZE:
        since = _since(rows, [row.size < VANISHING_SIZE for row in rows])
        return Finding(layer, "vanishing", since, f"Its typical size is only {size:.3g}.")
    if share >= DEAD_SHARE:
        since = _since(rows, [row.near_zero >= DEAD_SHARE for row in rows])
        detail = f"{share:.1%} of its values are near zero{' or negative' if signed else ''}."
        return Finding(layer, "dead", since, detail)
    return None


def _gradient_findings(by_layer: dict[str, list[StatsRow]]) -> Iterator[Finding]:
    latest = {}
    for layer, rows in by_layer.items():
        norms = [row.grad_norm for row in rows if row.grad_norm and math.isfinite(row.grad_norm)]
        if norms:
            latest[layer] = rows[-1].step, median(norms[-_RECENT_STEPS:])
    largest = max((norm for _, norm in latest.values()), default=0)
    for layer, (step, norm) in latest.items():
        if norm > EXPLODING_GRADIENT:
            yield Finding(layer, "exploding", step, f"Its gradient has norm {norm:.3g}.")
        elif norm < VANISHING_GRADIENT * largest:
            detail = f"Its gradient has norm {norm:.3g}, where another layer's has {largest:.3g}."
            yield Finding(layer, "vanishing", step, detail)


def diagnose(rows: list[StatsRow], signed: bool, slopes: Slopes) -> list[Finding]:
    """Return the first non-finite value, and the layers that look unhealthy.

    With `signed`, the share near zero includes every negative value.
    """
    findings: list[Finding | None] = []
    if broken := [row for row in rows if row.nonfinite]:
        first = min(broken, key=lambda row: row.ended)
        detail = (
            f"It is the first to give NaN or infinite values: {first.nonfinite:.0f} of them "
            f"at step {position(first.step)}."
        )
        findings.append(Finding(first.layer, "nonfinite", first.step, detail))
    by_layer = defaultdict(list)
    for row in rows:
        if not row.nonfinite:
            by_layer[row.layer].append(row)
    findings += [
        _saturation_finding(layer, history, slopes) or _activation_finding(layer, history, signed)
        for layer, history in by_layer.items()
    ]
    named = {finding.layer for finding in findings if finding}
    findings += [finding for finding in _gradient_findings(by_layer) if finding.layer not in named]
    return [finding for finding in findings if finding]
