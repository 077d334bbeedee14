"""The groups, folds and permutations of a probe, which are drawn once for all layers."""

from collections.abc import Callable

import numpy as np
import torch

from ....utils.errors import ArgumentError, InputError, counted, listing, warn
from ..variables import Array, Variable, coded, is_missing
from .folds import Folds
from .outcomes import share_varying
from .permutations import Permutations
from .sample import FEWEST_CASES, Sample

_FEWEST_DISTINCT = 4  # rows in each fold, for equal rows to be kept together


def _splits_a_group(groups: Array, values: Array) -> bool:
    return len(np.unique(groups)) < np.unique([groups, values], axis=1).shape[1]


def _fold_numbers(labels: Array) -> Array:
    """Number the user's folds in their sorted order, with -1 for a missing one."""
    if labels.ndim != 1:
        raise ArgumentError("`folds` must be a number, or a vector with the fold of each row.")
    is_tested = ~is_missing(labels)
    fold = np.full(len(labels), -1)
    names, fold[is_tested] = np.unique(labels[is_tested], return_inverse=True)
    if not len(names) or len(labels) - np.bincount(fold[is_tested]).max() < 3:
        raise InputError(
            "`folds` must have rows to test on, and at least 3 outside each fold to train on. For "
            "a fixed test set, give its rows one fold and leave the others' missing."
        )
    spelled = {str(name).lower().removesuffix(".0") for name in names}
    is_flag = spelled == {"0", "1"} and abs(fold[is_tested].mean() - 0.5) > 0.1
    if is_flag or spelled == {"true", "false"} or spelled & {"train", "-1"}:
        warn(
            "folds",
            f"`folds` gives the folds {listing(names)}, and each is held out in turn. For a fixed "
            "test set, make the fold of the training rows missing.",
        )
    return fold


class Design:
    """How a sample is validated. `equal_rows` finds the rows that have the same features.

    Attributes:
        groups: The number of each case's group, or None.
        folds: The folds of the real outcome.
        permutations: The orders of the permuted outcomes.
        swaps: For each column, whether whole groups exchange it.
        null_folds: The folds for each of those.
    """

    def __init__(
        self,
        sample: Sample,
        groups: Variable | None,
        folds: Variable | int,
        permutations: int,
        equal_rows: Callable[[], Array | None],
    ) -> None:
        self.sample, cases = sample, sample.cases
        self._count = folds if isinstance(folds, int) else 0  # of the folds to draw
        self.groups = None if cases.texts is None else cases.texts[cases.kept]
        if groups is not None:
            self.groups = coded(cases.labels(groups, "groups"), "groups")[1]
        self._check_enough("text" if groups is None else "group")
        equal = equal_rows() if self.groups is None else None
        if isinstance(folds, int):
            self.groups = self.groups if equal is None else self._equal_groups(equal)
            self.folds = self._learnable_folds()
        else:
            fold = _fold_numbers(cases.labels(folds, "folds"))
            self.folds = self._given_folds(fold, groups is not None, equal)
        self._check_classes()
        self._permute(permutations, equal_rows)

    def _check_enough(self, kind: str) -> None:
        folds, noun, names = self._count, self.sample.cases.noun, self.sample.class_names
        if len(self.sample) < (fewest := max(folds, FEWEST_CASES)):
            raise InputError(
                f"A probe {f'in {folds} folds ' if folds else ''}needs at least {fewest} {noun}s, "
                f"but there are {len(self.sample)}."
            )
        if folds and self.groups is not None and (count := len(set(self.groups))) < max(folds, 3):
            raise InputError(
                f"A {kind}'s {noun}s stay in one fold, so {folds} folds need at least "
                f"{max(folds, 3)} {kind}s, but there are {count}. Use fewer `folds`, or other "
                "`groups`."
            )
        if names and len(names) < 2:
            raise InputError(f"`outcome` has only one class, '{names[0]}'.")

    def _equal_groups(self, equal: Array) -> Array | None:
        if equal.max() + 1 < _FEWEST_DISTINCT * self._count:
            return None
        classes = self.sample.classes
        if classes is not None and min(len(set(equal[classes == c])) for c in set(classes)) < 2:
            return None  # such a class is one stimulus, which has to be in training too
        warn(
            "equal_rows",
            f"Only {equal.max() + 1:,} of the {len(equal):,} rows of `x` are distinct, so equal "
            "rows share a fold, lest the probe learn them by heart. Give `groups` to decide this "
            "yourself.",
        )
        return equal

    def _given_folds(self, fold: Array, has_groups: bool, equal: Array | None) -> Folds:
        if has_groups and self.groups is not None and _splits_a_group(self.groups, fold):
            raise InputError("`folds` splits some of the `groups`, which must stay in one fold.")
        if equal is not None and _splits_a_group(equal, fold):
            warn(
                "equal_rows",
                "`folds` separates rows of `x` that are equal, so the probe can score by learning "
                "them by heart.",
            )
        elif equal is not None:  # the inner folds and the permutations must keep them together too
            self.groups = equal
        return Folds(fold, self.sample.classes, self.groups)

    def _drawn(self, classes: Array | None) -> Folds:
        return Folds.drawn(len(self.sample), classes, self.groups, self._count)

    def _learnable_folds(self) -> Folds:
        """Draw folds, up to ten times, as a class in two groups may land in one fold by chance."""
        for _ in range(10):
            if not (folds := self._drawn(self.sample.classes)).unlearnable():
                break
        return folds

    def _check_classes(self) -> None:
        classes, names, noun = self.sample.classes, self.sample.class_names, self.sample.cases.noun
        if classes is None or names is None:
            return
        if rare := self.folds.unlearnable():
            sizes = (f"'{names[c]}' ({counted(int((classes == c).sum()), noun)})" for c in rare)
            raise InputError(
                f"All of the class {listing(sizes, quote='')} is in one fold, so no probe can both "
                f"learn it and be tested on it. A class needs two "
                f"{'rows' if self.groups is None else 'groups'}. Merge it with another, or make "
                "its outcome missing."
            )
        if untested := np.setdiff1d(classes, classes[self.folds.fold >= 0]).tolist():
            absent = listing(names[c] for c in untested)
            warn("folds", f"No held-out {noun} is of the class {absent}, so the score omits it.")

    def _swaps(self, groups: Array, equal_rows: Callable[[], Array | None]) -> Array:
        """Return for each column whether it is constant within groups, which then swap it."""
        sample = self.sample
        if sample.classes is None:
            shares = sample.outcome.share_varying(groups)
        else:
            shares = share_varying(torch.from_numpy(sample.classes).double()[:, None], groups)
        equal = equal_rows() if shares.any() and sample.cases.places.by == "row" else None
        if equal is not None and not _splits_a_group(groups, equal):
            raise InputError(
                "Outcomes would be permuted within groups whose rows of `x` are equal, which "
                "changes nothing. Give `x` one row for each stimulus, and name the trials of "
                "`outcome` after those rows."
            )
        if ((shares > 0) & (shares < 0.25)).any():
            warn(
                "permutations",
                "`outcome` varies within only a few groups. It is permuted within groups, which "
                "changes little, so `control` and `p` are high. If it is meant to be constant "
                "within groups, correct it.",
            )
        return shares == 0

    def _permute(self, count: int, equal_rows: Callable[[], Array | None]) -> None:
        sample, classes = self.sample, self.sample.classes
        # A lone control shows chance and tests nothing, so it ignores the groups.
        groups = self.groups if count > 1 else None
        self.swaps = np.zeros(1 if classes is not None else sample.outcome.width, bool)
        if groups is not None:
            self.swaps = self._swaps(groups, equal_rows)
        self.permutations = orders = Permutations(count, len(sample), groups)
        # Folds that were drawn to suit the classes must suit the permuted classes as well.
        is_redrawn = self._count > 0 and (count == 1 or classes is not None)
        self.null_folds = [self.folds] * count
        for number in range(count):
            permuted = None if classes is None else classes[orders.order(number, self.swaps[0])]
            if is_redrawn:
                self.null_folds[number] = self._drawn(permuted)
            elif permuted is not None:
                self.null_folds[number] = Folds(self.folds.fold, permuted, self.groups)

    def weights(self) -> torch.Tensor:
        """Return the cases' weights [sample, case] for the score and then for its jackknife."""
        return torch.from_numpy(self.folds.jackknife()).double()
