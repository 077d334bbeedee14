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
from .hook_callback import HookCallback


class ActivationStats(HookCallback):
    """Records each layer's mean, sd and share near zero at every training batch.

    As in fastai, near zero means at most 0.05, so every negative value counts, unless
    `near_zero="abs"`; and histograms have 40 bins from 0 to 10.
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
        if self.hooks is None:
            raise CaptureError("There are no statistics yet: pass this callback to a fit first.")
        return self.hooks

    def rows(self) -> list[StatsRow]:
        return self.statistics.rows()

    def summary(self) -> list[Finding]:
        return self.statistics.summary()

    @property
    def stats(self) -> Any:
        """In fastai's layout: for each step, a dictionary for each layer's last call."""
        steps, layers = L(), dict.fromkeys(self.hooks.layers if self.hooks else ())
        for _, rows in itertools.groupby(self.rows() if self.hooks else (), lambda row: row.step):
            latest = {_hooked_as(row.layer, layers): _as_fastai(row) for row in rows}
            steps.append(L([latest.get(layer) for layer in layers]))
        return steps


def _hooked_as(name: str, layers: Container[str]) -> str:
    return name if name in layers else str(parse(name, layers.__contains__).site)


def _as_fastai(row: StatsRow) -> dict[str, Any]:
    histogram = {} if row.hist is None else {"hist": torch.tensor(row.hist)}
    return {"mean": row.mean, "std": row.sd, "near_zero": row.near_zero, **histogram}
