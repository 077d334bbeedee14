"""`ActivationStats`: `hook_stats` for a Learner, with fastai's numbers."""

import itertools
from collections.abc import Container
from typing import Any

import torch
from fastai.callback import hook as fastai_hook
from fastcore.foundation import L

from ..analyses.training.diagnose import Finding, StatsRow
from ..analyses.training.statistics import Statistics
from ..utils.errors import ArgumentError, CaptureError
from ..values.address import parse
from ..values.results import Table
from .hook_callback import HookCallback


class ActivationStats(HookCallback):
    """A fastai callback that records each layer's mean, sd and share near zero during training.

    The defaults are fastai's: near zero means at most 0.05, so every negative value counts, and
    histograms have 40 bins from 0 to 10.

    Args:
        with_hist: Whether to keep histograms too.
        grad: Whether to record the norm of the gradient at each output too.
        near_zero: "fastai" counts values with `x <= threshold`, and "abs" those with `abs(x) <=
            threshold`.
        threshold: The bound up to which a value is near zero.
        **kwargs: `modules`, `every`, `remove_end` and `include_paramless`, as for `HookCallback`.
    """

    order = -20

    # fastai's own readers and plots work on `stats`.
    layer_stats = fastai_hook.ActivationStats.layer_stats
    hist = fastai_hook.ActivationStats.hist
    color_dim = fastai_hook.ActivationStats.color_dim
    plot_layer_stats = fastai_hook.ActivationStats.plot_layer_stats

    def __init__(
        self,
        with_hist: bool = False,
        grad: bool = False,
        near_zero: str = "fastai",
        threshold: float = 0.05,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if not self.is_forward or self.hook is not None:
            raise ArgumentError("ActivationStats has its own forward hook; `grad` adds gradients.")
        self.with_hist = with_hist
        self._options = (with_hist, grad, near_zero, threshold)
        self._fresh_fit = False
        Statistics([], None, 1, *self._options, training_only=False)  # checks the options now

    def before_fit(self) -> None:
        self._fresh_fit = True  # predicting sends this event too, and must not clear the numbers

    def before_train(self) -> None:
        if self._fresh_fit:
            self._fresh_fit = False
            self.remove()
            layers, every = self._chosen_layers(), self.every or 1
            self.hooks = Statistics(layers, None, every, *self._options, False, linear_bins=True)
            self.hooks.pause()

    def before_batch(self) -> None:
        if self.training:
            self.hooks.resume()

    def after_batch(self) -> None:
        if self.hooks is not None:
            self.hooks.pause()

    @property
    def statistics(self) -> Statistics:
        """Return the hook that holds the latest fit's numbers, like that of `hook_stats`."""
        if self.hooks is None:
            raise CaptureError("There are no statistics yet: pass this callback to a fit first.")
        return self.hooks

    def rows(self) -> Table[StatsRow]:
        """Return the statistics of each layer at each recorded step."""
        return self.statistics.rows()

    def summary(self) -> Table[Finding]:
        """Return the problems that the statistics point to."""
        return self.statistics.summary()

    @property
    def stats(self) -> Any:
        """Return the numbers in fastai's layout: by step, a dict for each layer's last call."""
        steps = L()
        layers = dict.fromkeys(self.hooks.layers if self.hooks else ())
        for _, rows in itertools.groupby(self.rows() if self.hooks else (), lambda row: row.step):
            latest = {_hooked_as(row.layer, layers): _as_fastai(row) for row in rows}
            steps.append(L([latest.get(layer) for layer in layers]))
        return steps


def _hooked_as(name: str, layers: Container[str]) -> str:
    """Return the hooked layer that a row belongs to, whose name may also number the call."""
    return name if name in layers else str(parse(name, layers.__contains__).site)


def _as_fastai(row: StatsRow) -> dict[str, Any]:
    histogram = {} if row.hist is None else {"hist": torch.tensor(row.hist)}
    return {"mean": row.mean, "std": row.sd, "near_zero": row.near_zero, **histogram}
