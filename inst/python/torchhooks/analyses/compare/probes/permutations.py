"""The permutations of a probe's outcome, for its control and its p-value."""

import numpy as np

from ..variables import Array


class Permutations:
    """Some random orders of `size` cases, which respect `groups` if there are any."""

    def __init__(self, count: int, size: int, groups: Array | None) -> None:
        self._keys = [np.random.permutation(size).astype(np.int32) for _ in range(count)]
        self.groups = groups

    def __len__(self) -> int:
        return len(self._keys)

    def order(self, number: int, swap: bool, present: Array | slice = slice(None)) -> Array:
        """Return whose outcome each of the `present` cases gets, counted among those alone.

        With `swap`, whole groups exchange their outcomes. Otherwise cases move within their groups.
        """
        keys = self._keys[number][present]
        if self.groups is None:
            return keys.argsort().argsort()
        groups = self.groups[present]
        if swap:
            _, firsts, codes = np.unique(groups, return_index=True, return_inverse=True)
            return firsts[keys[firsts].argsort()][codes]
        order = np.empty(len(keys), np.int64)
        order[groups.argsort(kind="stable")] = np.lexsort((keys, groups))
        return order
