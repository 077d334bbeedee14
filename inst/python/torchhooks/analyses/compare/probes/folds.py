"""The outer and inner folds of a nested cross-validation."""

import warnings
from collections.abc import Iterator
from functools import cached_property

import numpy as np

from ....utils.packages import require
from ..variables import Array

Split = tuple[Array, Array]  # the cases to learn from, and those to test on

INNER_FOLDS = 3
_MOST_BLOCKS = 20  # into which a lone test set is cut for its standard error


def _drawn(size: int, classes: Array | None, groups: Array | None, count: int, seed: int) -> Array:
    """Return each case's fold, of `count` or fewer if there are not enough cases or groups."""
    fold = np.full(size, -1, np.int32)
    count = min(count, size if groups is None else len(np.unique(groups)))
    if count < 2:
        return fold
    name = "KFold" if groups is None else "GroupKFold"
    if classes is not None and count <= np.bincount(classes).max():
        name = f"Stratified{name}"
    splitters = require("sklearn.model_selection", "scikit-learn")
    splitter = getattr(splitters, name)(count, shuffle=True, random_state=seed)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The least populated class")  # the score allows for it
        splits = [split for split in splitter.split(fold, classes, groups) if all(map(len, split))]
    for number, (_, test) in enumerate(splits):
        fold[test] = number
    return fold


def _splits(cases: Array, fold: Array) -> list[Split]:
    return [(cases[fold != n], cases[fold == n]) for n in np.unique(fold[fold >= 0])]


class Folds:
    """The folds for one outcome, which every layer gets, so that layers differ by features alone.

    `fold` has each case's number, or -1 if it is only trained on. Inner folds keep `groups`
    together, and spread `classes` evenly.
    """

    def __init__(self, fold: Array, classes: Array | None, groups: Array | None) -> None:
        self.fold, self.classes, self.groups = fold, classes, groups

    @classmethod
    def drawn(cls, size: int, classes: Array | None, groups: Array | None, count: int) -> "Folds":
        return cls(_drawn(size, classes, groups, count, np.random.randint(2**31)), classes, groups)

    def of(self, present: Array) -> "Folds":
        """Return the same folds for only the cases that a mask marks."""
        if present.all():
            return self
        classes, groups = (None if v is None else v[present] for v in (self.classes, self.groups))
        return Folds(self.fold[present], classes, groups)

    @property
    def outer(self) -> list[Split]:
        return _splits(np.arange(len(self.fold)), self.fold)

    def _inner_fold(self, train: Array) -> Array:
        classes, groups = (None if v is None else v[train] for v in (self.classes, self.groups))
        if groups is not None and np.ptp(groups) == 0:  # one group cannot be held out from itself
            groups = None
        return _drawn(len(train), classes, groups, INNER_FOLDS, 0).astype(np.int8)

    @cached_property
    def _inner_folds(self) -> list[Array]:
        return [self._inner_fold(train) for train, _ in self.outer]

    def nested(self) -> Iterator[tuple[Split, list[Split]]]:
        """Yield each outer split, with the inner splits of its training cases."""
        for split, inner in zip(self.outer, self._inner_folds, strict=True):
            yield split, _splits(split[0], inner)

    def whole(self) -> tuple[Split, list[Split]]:
        """Return a split that trains on every case, with its inner splits."""
        cases = np.arange(len(self.fold))
        return (cases, cases[:0]), _splits(cases, self._inner_fold(cases))

    def unlearnable(self) -> list[int]:
        """Return the classes whose cases are all tested in one fold."""
        classes = () if self.classes is None else np.unique(self.classes)
        folds = {int(c): np.unique(self.fold[self.classes == c]) for c in classes}
        return [c for c, own in folds.items() if len(own) == 1 and own[0] >= 0]

    def jackknife(self) -> Array:
        """Return masks [sample, case]: all tested cases, and then all but each fold's in turn.

        A lone test set is cut into runs of cases, or of groups.
        """
        tested, blocks = self.fold >= 0, self.fold.copy()
        if blocks.max() == 0:
            units = np.arange(len(blocks)) if self.groups is None else self.groups
            units = np.unique(units[tested], return_inverse=True)[1]
            blocks[tested] = units * min(_MOST_BLOCKS, units.max() + 1) // (units.max() + 1)
        return np.stack([tested, *(tested & (blocks != n) for n in np.unique(blocks[tested]))])
