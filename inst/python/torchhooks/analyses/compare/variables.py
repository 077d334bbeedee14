"""What users know about their rows, such as outcomes, groups and conditions."""

from dataclasses import dataclass

import numpy as np

from ...representations.representation import Representation, texts_of
from ...utils.errors import ArgumentError, InputError, counted
from ...utils.tensors import as_vector
from ...utils.types import ArrayLike
from .matching import names_for, places_of

Array = np.ndarray


@dataclass
class Variable:
    """A value or a row of values for each row, trial, token or word, as one array.

    If it came as one vector for each row, `values` has them joined and `lengths` has their lengths.
    """

    values: Array
    names: list[str] | None = None
    lengths: list[int] | None = None
    columns: list[str] | None = None
    levels: list[str] | None = None  # the order of its labels, if the user gave one
    is_indexed: bool = False  # its names are a pandas index, which need not be meant as names

    @classmethod
    def of(cls, values: "Variable | ArrayLike") -> "Variable":
        """Convert an array, a pandas object, or a list with one vector for each row."""
        if isinstance(values, Variable):
            return values
        if isinstance(values, list | tuple) and values and all(np.ndim(row) for row in values):
            flat = [value for row in values for value in as_vector(row).tolist()]
            return cls(np.asarray(flat), lengths=[len(row) for row in values])
        if isinstance(values, list | tuple) and any(isinstance(value, str) for value in values):
            return cls(np.array(values, dtype=object))  # or NaN would become a text
        names, columns = texts_of(values, "index"), texts_of(values, "columns")
        return cls(as_vector(values), names, columns=columns, is_indexed=True)

    @classmethod
    def of_any(cls, values: "Variable | ArrayLike | None") -> "Variable | None":
        return None if values is None else cls.of(values)

    @property
    def rows(self) -> int:
        return len(self.values if self.lengths is None else self.lengths)

    def order_for(self, layer: Representation, argument: str) -> Array:
        """Return the place of the value for each of the layer's rows, by name or else by order."""
        if self.rows != layer.size:
            raise InputError(
                f"`{argument}` has {counted(self.rows, 'row')}, but `{layer.owner}` has "
                f"{layer.size:,}."
            )
        if self.names and (names := names_for(layer, self.names, f"`{argument}`", self.is_indexed)):
            return places_of(names, self.names, f"`{layer.owner}`", f"`{argument}`").numpy()
        return np.arange(layer.size)


def is_missing(values: Array) -> Array:
    is_nan = values != values
    return is_nan | (values == np.array(None)) if values.dtype == object else is_nan


def coded(labels: Array, argument: str) -> tuple[Array, Array]:
    """Return the distinct labels in sorted order, and the place of each label among them."""
    if labels.ndim != 1 or is_missing(labels).any():
        raise ArgumentError(f"`{argument}` must be a vector without missing values.")
    return np.unique(labels, return_inverse=True)
