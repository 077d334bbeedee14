"""The outcome and covariates of a probe's cases, checked and without the cases that lack them."""

from typing import NamedTuple

import numpy as np
import torch

from ....representations.representation import Representation
from ....utils.errors import ArgumentError, InputError, counted, listing, position, warn
from ..variables import Array, Variable, is_missing
from .cases import Cases
from .outcomes import ByCase

FEWEST_CASES = 6


class Part(NamedTuple):
    """Columns of the outcome that have numbers for the same cases, and are permuted alike."""

    columns: Array
    present: Array  # a mask of those cases
    swap: bool


def _are_classes(values: Array) -> bool:
    if values.ndim == 1 and values.dtype == object:  # as it was made to hold None
        values = np.asarray(values[~is_missing(values)].tolist())
    if values.ndim > 2 or values.dtype.kind not in ("biufU" if values.ndim == 1 else "biufO"):
        raise ArgumentError("`outcome` must be classes, numbers, or a matrix of numbers.")
    return values.ndim == 1 and values.dtype.kind != "f"


def _complete_trials(outcome: ByCase, known: ByCase | None) -> tuple[ByCase, ByCase | None]:
    """Leave out trials that lack their outcome or covariates, so that both means have the same."""
    used = outcome.trials().has_any()
    if known is None or not known.has_trials:
        return outcome.of_trials(used), known
    if not np.array_equal(known.cases, outcome.cases):
        raise InputError("`covariates` must have the trials of `outcome`, in the same order.")
    if (lacking := used & ~known.trials().has_all()).any():
        warn("skipped", f"Left out {counted(int(lacking.sum()), 'trial')} with missing covariates.")
    outcome, known = outcome.of_trials(used & ~lacking), known.of_trials(used & ~lacking)
    varies = len(known.cases) and known.trials().share_varying(known.cases).any()
    if varies and not outcome.trials().has_all().all():
        warn(
            "skipped",
            "The columns of `outcome` lack different trials, but `covariates` are averaged over "
            "the same trials for all. For exact results, probe such columns one at a time.",
        )
    return outcome, known


class Sample:
    """What is known of the cases that a probe learns from.

    Attributes:
        cases: Where they lie in a layer, and which are kept. The rest covers only those.
        outcome: Their outcome.
        covariates: Their covariates as [case, column], which may have no columns.
        classes: The number of each one's class, or None if the outcome is numbers.
        class_names: The names of those classes, or None likewise.
    """

    def __init__(
        self,
        layers: list[Representation],
        leader: Representation,
        outcome: Variable,
        covariates: Variable | None,
    ) -> None:
        are_classes = _are_classes(outcome.values)
        cases, values = Cases.of_outcome(leader, outcome)
        cases.find_texts(layers)
        self.cases = cases
        known = None if covariates is None else cases.by_case(covariates, "covariates")
        if cases.trials is not None:
            if are_classes:
                raise InputError(
                    "`outcome` has several values for a row of `x`. Numbers would be averaged, but "
                    "classes cannot be. Give one for each row, or their proportions."
                )
            values, known = _complete_trials(values, known)
        cases.kept = ~is_missing(values.labels()) if are_classes else values.has_any()
        if cases.places.by == "row" and not cases.kept.all():
            count = counted(int((~cases.kept).sum()), "row")
            warn("skipped", f"Left out {count} with a missing outcome.")
        self.covariates = self._complete_covariates(known)
        self.covariate_names = covariates.columns if covariates else None
        self.outcome = values.of(cases.kept)
        self.classes: Array | None = None
        self.class_names: list[str] | None = None
        if are_classes:
            labels = np.asarray(self.outcome.labels().tolist())
            names, self.classes = np.unique(labels, return_inverse=True)
            self.class_names = [str(name) for name in names]

    def __len__(self) -> int:
        return self.outcome.count

    def _complete_covariates(self, covariates: ByCase | None) -> torch.Tensor:
        """Return the covariates, and leave out the cases that lack some."""
        cases = self.cases
        if covariates is None:
            return torch.empty(int(cases.kept.sum()), 0, dtype=torch.float64, device="cpu")
        numbers = covariates.numbers()
        if (lacking := cases.kept & numbers.isnan().any(1).numpy()).any():
            count = counted(int(lacking.sum()), cases.noun)
            warn("skipped", f"Left out {count} with missing covariates.")
            cases.kept &= ~lacking
        return numbers[cases.kept]

    def parts(self, fold: Array, swaps: Array) -> list[Part]:
        """Group the columns by their missing cases, and warn of those that cannot be scored."""
        columns_by_mask: dict[tuple[bytes, bool], list[int]] = {}
        constant = []
        for columns, block in self.outcome.blocks():
            masks = np.packbits(block.isfinite().numpy(), 0).T
            varies = block.nan_to_num(-torch.inf).amax(0) > block.nan_to_num(torch.inf).amin(0)
            for column, mask in zip(range(columns.start, columns.stop), masks, strict=True):
                columns_by_mask.setdefault((mask.tobytes(), bool(swaps[column])), []).append(column)
            constant += ((~varies).nonzero()[:, 0] + columns.start).tolist()
        parts, scarce = [], []
        for (key, swap), members in columns_by_mask.items():
            present = np.unpackbits(np.frombuffer(key, np.uint8), count=len(self)).astype(bool)
            tested = np.bincount(fold[present & (fold >= 0)])
            if present.sum() >= FEWEST_CASES and len(tested) and present.sum() - tested.max() > 1:
                parts.append(Part(np.array(members), present, swap))
            else:
                scarce += members
        self._report(sorted(set(constant) - set(scarce)), sorted(scarce))
        return parts

    def _report(self, constant: list[int], scarce: list[int]) -> None:
        if len(constant) + len(scarce) == self.outcome.width:
            cause = "is constant" if constant else "has too few values in the folds"
            raise InputError(f"`outcome` {cause}, so there is nothing to predict.")
        for which, columns in (("Constant columns", constant), ("Nearly empty columns", scarce)):
            if columns:
                numbers = listing(map(position, columns), quote="")
                warn("constant", f"{which} of `outcome` are left out of the mean: {numbers}.")
