"""The nested cross-validation of one layer, for the real outcome and for permuted ones."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from ....representations.representation import slices
from ..variables import Array
from . import logistic, ridge
from .design import Design
from .folds import Folds, Split
from .outcomes import CELLS_AT_ONCE, share_varying
from .principal_axes import PrincipalAxes, Weights
from .sample import Part
from .scores import scores

_CACHE_BYTES = 400_000_000


def _missing(*shape: int) -> Tensor:
    return torch.full(shape, torch.nan, dtype=torch.float64, device="cpu")


@dataclass
class Kept:
    """The held-out predictions [case, output], and the model that is fitted to all cases."""

    fitted: Tensor
    weights: Weights
    parts: Tensor
    limits: list[Tensor] = field(default_factory=list)

    @classmethod
    def empty(cls, features: Tensor, covariates: Tensor, outputs: int) -> "Kept":
        weights = Weights(
            features=_missing(features.shape[1], outputs),
            covariates=_missing(covariates.shape[1], outputs),
            intercept=_missing(outputs),
        )
        return cls(_missing(len(features), outputs), weights, torch.full((outputs,), -1))

    def add(self, outputs: Array | slice, weights: Weights) -> None:
        """File the weights of some outputs, which belong to the latest of `limits`."""
        for table, own in zip(self.weights, weights, strict=True):
            table[..., outputs] = own
        self.parts[outputs] = len(self.limits) - 1


@dataclass
class Evaluation:
    """One layer's scores, with a column for each of the outcome's, or one for classes."""

    real: Tensor  # of all held-out cases, and then without each fold
    null: Tensor  # of each permutation
    kept: Kept | None


class _Splitter:
    """A maker of the principal axes of splits, which remembers them if they will be used again."""

    def __init__(self, features: Tensor, covariates: Tensor, remember: bool = False) -> None:
        self._known = features, covariates
        self._room = _CACHE_BYTES if remember else 0
        self._made: dict[tuple[bytes, ...], PrincipalAxes] = {}

    def __call__(self, split: Split) -> PrincipalAxes:
        key = tuple(cases.tobytes() for cases in split)
        axes = self._made.get(key) or PrincipalAxes(*self._known, split)
        if key not in self._made and (size := axes.train.nbytes + axes.test.nbytes) <= self._room:
            self._made[key], self._room = axes, self._room - size
        return axes

    def each(self, splits: list[Split]) -> Iterator[tuple[Split, PrincipalAxes]]:
        return ((split, self(split)) for split in splits)


def _held_out_numbers(axes_of: _Splitter, folds: Folds, outcome: Tensor) -> Tensor:
    predicted, searchable = torch.full_like(outcome, torch.nan), ridge.searchable(outcome)
    for (train, test), inner in folds.nested():
        penalties = ridge.best_penalties(searchable, axes_of.each(inner))
        axes = axes_of((train, test))
        predicted[test] = axes.test @ ridge.fit(axes, outcome[train], penalties)
    return predicted


class NumberValidation:
    """The validation of a numeric outcome. Permuted outcomes are further columns of one fit."""

    def __init__(self, design: Design, metric: str) -> None:
        self._design, self._metric, self._sample = design, metric, design.sample
        self._weights = design.weights()
        parts = design.sample.parts(design.folds.fold, design.swaps)
        self._parts = [(part, design.folds.of(part.present)) for part in parts]

    def __call__(self, features: Tensor, keep: bool) -> Evaluation:
        sample, width = self._sample, self._sample.outcome.width
        kept = Kept.empty(features, sample.covariates, width) if keep else None
        real = _missing(len(self._weights), width)
        null = _missing(len(self._design.null_folds), width)
        result = Evaluation(real, null, kept)
        for part, folds in self._parts:
            own = features if part.present.all() else features[part.present]
            self._evaluate(own, part, folds, result)
        return result

    def _evaluate(self, features: Tensor, part: Part, folds: Folds, result: Evaluation) -> None:
        design, present, kept = self._design, part.present, result.kept
        step = max(CELLS_AT_ONCE // len(features), min(features.shape[1], 1000), 1)
        null_folds = folds
        if design.null_folds and design.null_folds[0] is not design.folds:
            null_folds = design.null_folds[0].of(present)
        is_reused = len(part.columns) > step or (null_folds is folds and len(result.null) > 0)
        axes_of = _Splitter(features, self._sample.covariates[present], is_reused)
        weights = self._weights[:, present]
        if kept:
            whole, inner = folds.whole()
            all_axes = axes_of(whole)
            kept.limits.append(all_axes.limits())
        for block in slices(len(part.columns), step):
            columns = part.columns[block]
            outcome = self._sample.outcome.numbers(columns)[present]
            predicted = _held_out_numbers(axes_of, folds, outcome)
            result.real[:, columns] = scores(self._metric, outcome, predicted, weights)
            if kept:
                kept.fitted[np.ix_(present, columns)] = predicted
                penalties = ridge.best_penalties(ridge.searchable(outcome), axes_of.each(inner))
                kept.add(columns, all_axes.weights(ridge.fit(all_axes, outcome, penalties)))
            for numbers in slices(len(result.null), step // len(columns)):
                permuted = self._permuted(outcome, part, numbers)
                predicted = _held_out_numbers(axes_of, null_folds, permuted)
                null = scores(self._metric, permuted, predicted, weights[:1])
                result.null[numbers, columns] = null.view(-1, len(columns))

    def _permuted(self, outcome: Tensor, part: Part, numbers: slice) -> Tensor:
        """Permute what the covariates leave of the outcome (Freedman and Lane 1983)."""
        permutations, present = self._design.permutations, part.present
        known = self._sample.covariates[present]
        if part.swap and permutations.groups is not None:  # so that groups stay constant
            groups = torch.from_numpy(permutations.groups[present])
            sums = known.new_zeros(int(groups.max()) + 1, known.shape[1])
            known = (sums.index_add_(0, groups, known) / groups.bincount()[:, None])[groups]
        cases = np.arange(len(known))
        basis = PrincipalAxes(known[:, :0], known, (cases, cases[:0])).train[:, 1:]
        explained = basis @ (basis.T @ outcome) / len(basis)
        residuals = outcome - explained
        orders = (
            permutations.order(n, part.swap, present) for n in range(numbers.start, numbers.stop)
        )
        return torch.cat([residuals[order].add_(explained) for order in orders], 1)


class ClassValidation:
    """The validation of classes. Covariates move with a permuted class wherever they can."""

    def __init__(self, design: Design, metric: str) -> None:
        self._design, self._metric, self._weights = design, metric, design.weights()
        self._count = len(design.sample.class_names or ())

    def _fit(
        self, axes_of: _Splitter, folds: Folds, split: Split, inner: list[Split]
    ) -> tuple[PrincipalAxes, Tensor]:
        classes = torch.as_tensor(folds.classes)
        place = logistic.best_penalty(classes, self._count, axes_of.each(inner))
        axes = axes_of(split)
        return axes, logistic.fit(axes, classes[split[0]], self._count, place)

    def _held_out(self, axes_of: _Splitter, folds: Folds) -> tuple[Tensor, Tensor]:
        """Return the held-out probabilities, and their scores."""
        predicted = _missing(len(folds.fold), self._count)
        for split, inner in folds.nested():
            predicted[split[1]] = logistic.probabilities(*self._fit(axes_of, folds, split, inner))
        truth = torch.as_tensor(folds.classes)[:, None]
        return predicted, scores(self._metric, truth, predicted, self._weights)

    def __call__(self, features: Tensor, keep: bool) -> Evaluation:
        design, orders, swap = self._design, self._design.permutations, self._design.swaps[0]
        covariates = design.sample.covariates
        axes_of = _Splitter(features, covariates)
        predicted, real = self._held_out(axes_of, design.folds)
        result = Evaluation(real, _missing(len(orders), 1), None)
        stay = swap and orders.groups is not None and share_varying(covariates, orders.groups).any()
        for number, folds in enumerate(design.null_folds):
            moved = covariates if stay else covariates[orders.order(number, swap)]
            result.null[number] = self._held_out(_Splitter(features, moved), folds)[1][0]
        if keep:
            result.kept = kept = Kept.empty(features, covariates, self._count)
            axes, weights = self._fit(axes_of, design.folds, *design.folds.whole())
            kept.fitted = predicted
            kept.limits.append(axes.limits())
            kept.add(slice(None), axes.weights(weights))
        return result
