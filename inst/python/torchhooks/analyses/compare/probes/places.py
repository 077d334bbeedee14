"""Where in a layer the cases of a probe lie: in its rows, their tokens or their words."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ....representations.representation import Representation
from ....utils.errors import InputError
from ....utils.memory import check_fits
from ....utils.rows import is_padding
from ..variables import Array


def _real_places(block: Tensor) -> Tensor:
    """Return a mask [row, place] that is false at padding."""
    return ~is_padding(block.flatten(2)).all(2)


def lengths_of(layer: Representation) -> Array | None:
    """Return each row's unpadded length, or None if the layer is not [row, token or word, ...]."""
    if len(layer.shape) < 2 or layer.axes[1:2] not in ((), (None,), ("token",), ("word",)):
        return None
    return torch.cat([_real_places(block).sum(1) for _, block in layer.blocks()]).numpy()


@dataclass
class Places:
    """One way to read a layer as cases, which `by` says are each a "row", "token" or "word"."""

    by: str
    counts: Array  # of the cases in each row
    lengths: Array | None = None  # each row's unpadded length on its second axis
    words: Tensor | None = None  # each token's case, if tokens are averaged into words

    @classmethod
    def of_rows(cls, layer: Representation) -> "Places":
        return cls("row", np.ones(len(layer), np.int64))

    @classmethod
    def within_rows(cls, layer: Representation) -> list["Places"]:
        """Return the layer's own second axis, and then the words that its tokens make up."""
        lengths = lengths_of(layer)
        if lengths is None:
            return []
        own = cls("word" if "word" in layer.axes else "token", lengths, lengths)
        tokens = None if layer.has_own_tokens else layer.tokens(layer.order.tolist())
        has_words = tokens and "text_id" not in tokens and len(tokens["word"]) == lengths.sum()
        if own.by == "word" or not tokens or not has_words:
            return [own]
        counts = torch.zeros(len(layer), dtype=torch.int64)
        counts.scatter_reduce_(0, tokens["row"], tokens["word"].long() + 1, "amax")
        first_word = (counts.cumsum(0) - counts)[tokens["row"]]
        words = torch.where(tokens["word"] < 0, -1, first_word + tokens["word"])
        return [own, cls("word", counts.numpy(), lengths, words)]

    def shape_in(self, layer: Representation) -> torch.Size:
        """Return the shape of one case's features."""
        return layer.shape if self.lengths is None else layer.shape[1:]

    def features(self, layer: Representation, kept: Array | slice, limit: float | None) -> Tensor:
        """Return the `kept` cases' features as [case, feature] in doubles.

        The check of memory counts them twice, as fitting takes a copy.
        """
        count, width = int(self.counts.sum()), self.shape_in(layer).numel()
        check_fits(16 * count * width, limit, f"Pool {layer}, or take fewer rows.")
        if self.lengths is None:
            layer.check_numbers()
            return layer.matrix(slice(None))[kept]
        if not np.array_equal(np.asarray(lengths_of(layer)), self.lengths):
            raise InputError(f"The {self.by}s of {layer} are not the first layer's. Use `layers`.")
        features = torch.cat([b[_real_places(b)].flatten(1) for _, b in layer.blocks()]).double()
        if self.words is not None:
            in_word = self.words >= 0
            words = self.words[in_word]
            features = features.new_zeros(count, width).index_add_(0, words, features[in_word])
            features /= words.bincount(minlength=count)[:, None]
        features = features[kept]
        if not features.isfinite().all():
            raise InputError(f"There are missing or infinite values in {layer}.")
        return features
