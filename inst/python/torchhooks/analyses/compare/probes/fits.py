"""`ProbeFit`: the model that a probe keeps of one layer."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ....representations.given import features_of
from ....representations.representation import Representation
from ....utils.errors import ArgumentError, InputError, counted, listing, shape_text, warn
from ....utils.types import ArrayLike
from ....values.results import with_labels
from ..matching import align
from ..variables import Variable
from .cases import Cases
from .places import Places
from .principal_axes import tamed


def _in_order(values: Tensor, names: list[str] | None, wanted: list[str] | None, of: str) -> Tensor:
    """Put columns into the order of those that the probe was fitted to, if both have names."""
    if not names or not wanted or names == wanted:
        return values
    if len(set(wanted)) < len(wanted) or any(names.count(name) != 1 for name in wanted):
        raise InputError(
            f"{of} must have the columns {listing(wanted)}, once each, but has {listing(names)}."
        )
    return values[:, [names.index(name) for name in wanted]]


@dataclass
class ProbeFit:
    """One layer's linear model, which `probe_layers` keeps with `keep=True`.

    An output is a column of the outcome, or a class.

    Attributes:
        layer: The layer's address.
        fitted: The held-out predictions [case, output], which for classes are probabilities. A case
            that was never held out has NaN.
        coef: The weights [feature, output] on the layer's own scale, fitted to all cases.
        intercept: The intercept of each output.
        covariate_coef: The weights [covariate, output].
        limits: The features' means, how far out a fitted value can be, and how far out a new one
            must be to count as only that far. It is [3, feature, part].
        parts: The part of each output. Outputs that have the same missing cases share one.
        by: Whether a case is a "row", or a "token" or "word" within a row.
        shape: The shape of one case's features.
        are_classes: Whether the outputs are classes.
        feature_names: The names of the features, if they had any.
        covariate_names: The names of the covariates likewise.
    """

    layer: str
    fitted: Tensor
    coef: Tensor
    intercept: Tensor
    covariate_coef: Tensor
    limits: Tensor
    parts: Tensor
    by: str
    shape: tuple[int, ...]
    are_classes: bool
    feature_names: list[str] | None = None
    covariate_names: list[str] | None = None

    def _layer_in(self, new: object) -> Representation:
        layers = {layer.name: layer for layer in features_of(new, None, "new")}
        for name in (self.layer, self.layer.rpartition("/")[2], "new"):
            if name in layers:
                return align([layers[name]], 1, "A prediction")
        raise InputError(f"`new` has no layer '{self.layer}'. It has {listing(layers)}.")

    def _places_in(self, layer: Representation) -> Places:
        options = [Places.of_rows(layer)] if self.by == "row" else Places.within_rows(layer)
        for places in options:
            is_named = self.feature_names and layer.columns
            if places.by == self.by and (is_named or places.shape_in(layer) == tuple(self.shape)):
                return places
        raise InputError(
            f"The probe was fitted to {self.by}s of {shape_text(self.shape)} features, but the "
            f"rows of {layer} have the shape {shape_text(layer.shape)}. Extract both alike."
        )

    def _covariates(self, cases: Cases, covariates: ArrayLike | None) -> Tensor:
        wanted = len(self.covariate_coef)
        if (covariates is None) != (wanted == 0):
            problem = "with covariates, so give" if wanted else "without covariates, so leave out"
            raise ArgumentError(f"The probe was fitted {problem} `covariates`.")
        if covariates is None:
            return self.coef.new_zeros(len(cases.rows), 0)
        variable = Variable.of(covariates)
        values = cases.by_case(variable, "covariates").numbers()
        values = _in_order(values, variable.columns, self.covariate_names, "`covariates`")
        if values.shape[1] != wanted:
            raise InputError(f"`covariates` must have {counted(wanted, 'column')}, as in the fit.")
        return values

    def predict(self, new: object, covariates: ArrayLike | None = None) -> Tensor:
        """Predict new rows, or their tokens or words, as [case, output].

        Args:
            new: Features in any form that `probe_layers` takes, made like those of the fit.
            covariates: The new cases' covariates, if the fit had any.

        Returns:
            Numbers, or the probabilities of classes. The attribute `row_names` names any rows.
        """
        layer = self._layer_in(new)
        cases = Cases(layer, self._places_in(layer))
        features = cases.places.features(layer, slice(None), None)
        features = _in_order(features, layer.columns, self.feature_names, "`new`")
        predicted = self.intercept + self._covariates(cases, covariates) @ self.covariate_coef
        is_far = torch.zeros(len(features), dtype=torch.bool, device="cpu")
        for part, limits in enumerate(self.limits.unbind(2)):
            bounded, outputs = tamed(features, *limits), self.parts == part
            predicted[:, outputs] += bounded @ self.coef[:, outputs]
            is_far |= (bounded != features).any(1)
        if is_far.any():
            warn(
                "bounded",
                f"In {counted(int(is_far.sum()), self.by)} of `new`, some features lie far outside "
                "the range that the probe was fitted to, and count as less extreme than they are.",
            )
        predicted = predicted.softmax(1) if self.are_classes else predicted
        names = layer.names if self.by == "row" else None
        return with_labels(cases.spread(predicted), row_names=names)
