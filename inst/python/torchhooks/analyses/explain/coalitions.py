"""Methods that set whole groups of cells to the baseline: occlusion and Shapley values."""

import math
from collections import defaultdict
from functools import cache

import numpy as np
import torch
from torch import Tensor

from ...utils.errors import ArgumentError
from ...utils.means import standard_errors
from .groups import Groups
from .subject import Scorer, Subject

MOST_EXACT, MOST_GROUPS, MOST_COPIES = 10, 1000, 2_000_000
_ORDERS_AT_ONCE = 64


class Coalitions:
    """The scores of a batch's rows with some of their groups removed.

    A group that equals its baseline changes nothing, and is never run. The others are a row's
    "players", which are numbered from 0 in each row.

    Attributes:
        is_player: A mask [row, group], over the groups of all subjects.
    """

    def __init__(self, scorer: Scorer, subjects: list[Subject], groups: list[Groups]) -> None:
        self._scorer, self._subjects = scorer, subjects
        self._sizes = [own.size for own in groups]
        differing = [
            own.sums(s.differs().float()) > 0 for s, own in zip(subjects, groups, strict=True)
        ]
        self.is_player = torch.cat(differing, 1).cpu()
        from_one = (self.is_player.cumsum(1) * self.is_player).to(scorer.device)
        self._players = [  # for each cell, from 1, with 0 for none
            torch.nn.functional.pad(numbers, (1, 0)).gather(1, own.of_cell + 1)
            for numbers, own in zip(from_one.split(self._sizes, 1), groups, strict=True)
        ]

    def rows_alike(self, draws: list[int]) -> dict[tuple[int, int], list[int]]:
        """Return the rows by their number of players and their `draw`."""
        rows = defaultdict(list)
        for row, key in enumerate(zip(self.is_player.sum(1).tolist(), draws, strict=True)):
            rows[key].append(row)
        return rows

    def scores(self, rows: list[int], removed: np.ndarray) -> Tensor:
        """Return the scores [row, coalition], for a mask [coalition, player] of what is removed."""
        scorer = self._scorer
        masks = torch.from_numpy(np.pad(removed, ((0, 0), (1, 0)))).to(scorer.device)
        scores = []
        for picks, numbers in scorer.pairs(torch.tensor(rows), len(masks)):
            cells = [masks[numbers].gather(1, players[picks]) for players in self._players]
            scores.append(scorer.without(self._subjects, picks, cells))
        return torch.cat(scores).double().view(len(rows), len(masks))

    def by_subject(self, by_player: Tensor) -> list[Tensor]:
        """Turn [row, player] into [row, group] for each subject."""
        places = (self.is_player.cumsum(1) - 1).clamp(min=0)
        return list(by_player.gather(1, places).where(self.is_player, 0).split(self._sizes, 1))


def occlusion(coalitions: Coalitions, scores: Tensor) -> list[Tensor]:
    """Return what each row's score loses without each group."""
    lost = torch.zeros(coalitions.is_player.shape, dtype=scores.dtype)
    for (count, _), rows in coalitions.rows_alike([0] * len(scores)).items():
        if count:
            without = coalitions.scores(rows, np.eye(count, dtype=bool))
            lost[rows, :count] = scores[rows, None] - without.to(scores.dtype)
    return coalitions.by_subject(lost)


@cache
def _all_coalitions(count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return every mask [coalition, player], and what each one's score counts for each player."""
    removed = (np.arange(2**count)[:, None] >> np.arange(count)) % 2 == 1
    weights = np.array([1 / (count * math.comb(count - 1, others)) for others in range(count)])
    others = removed.sum(1, keepdims=True) - removed
    return removed, np.where(removed, -1, 1) * weights[others]


def _sampled(coalitions: Coalitions, rows: list[int], ranks: np.ndarray) -> tuple[Tensor, Tensor]:
    """Remove the players in some orders, given as their `ranks` [order, player].

    Returns what each removal loses as [row, order, player], and the score without any player.
    """
    orders, count = ranks.shape
    removed = (ranks[:, None] < np.arange(count + 1)[:, None]).reshape(-1, count)
    # Orders meet at their two ends, and are run there only once.
    _, firsts, places = np.unique(np.packbits(removed, 1), True, True, axis=0)
    scores = coalitions.scores(rows, removed[firsts])[:, places.ravel()].view(-1, orders, count + 1)
    return -scores.diff().take_along_dim(torch.from_numpy(ranks)[None], 2), scores[:, 0, -1]


def _check_size(players: int, orders: int, baselines: int) -> None:
    if players > MOST_GROUPS:
        raise ArgumentError(
            f"Shapley values take at most {MOST_GROUPS:,} groups, and a row has {players:,}. Join "
            "its elements into fewer with `by`."
        )
    copies = baselines * (2**players if players <= MOST_EXACT else players * orders)
    if copies > MOST_COPIES:
        raise ArgumentError(
            f"That takes {copies:,} passes for one row, and the limit is {MOST_COPIES:,}. Give "
            "fewer groups or `steps`, or a smaller `background`."
        )


def shapley(
    coalitions: Coalitions, orders: int, seed: int, draws: list[int], baselines: int
) -> tuple[list[Tensor], list[Tensor], Tensor, Tensor]:
    """Return the values, their variances, the scores without any group, and the orders used.

    The orders come in opposite pairs, whose errors partly cancel. They depend on the `seed` and on
    a row's `draw` from the background, but not on the other rows.
    """
    counts, pairs = coalitions.is_player.sum(1), math.ceil(orders / 2)
    _check_size(int(counts.max()), 2 * pairs, baselines)
    values, variances = torch.zeros(2, *coalitions.is_player.shape, dtype=torch.float64)
    start, is_sampled = values.new_zeros(len(values)), counts > MOST_EXACT
    draws = (torch.tensor(draws) * is_sampled).tolist()
    for (count, draw), rows in coalitions.rows_alike(draws).items():
        if count <= MOST_EXACT:
            removed, weights = _all_coalitions(count)
            scores = coalitions.scores(rows, removed)
            values[rows, :count], start[rows] = scores @ torch.from_numpy(weights), scores[:, -1]
            continue
        ranks = np.random.default_rng([seed, draw]).random((pairs, count)).argsort(1)
        ranks = np.stack([ranks, count - 1 - ranks], 1).reshape(-1, count)
        sums = squares = values.new_zeros(())
        for first in range(0, len(ranks), _ORDERS_AT_ONCE):
            lost, start[rows] = _sampled(coalitions, rows, ranks[first : first + _ORDERS_AT_ONCE])
            of_pairs = lost.unflatten(1, (-1, 2)).mean(2)
            sums, squares = sums + of_pairs.sum(1), squares + of_pairs.square().sum(1)
        values[rows, :count] = sums / pairs
        variances[rows, :count] = standard_errors(sums, squares, pairs).square()
    by_subject = coalitions.by_subject
    return by_subject(values), by_subject(variances), start, 2 * pairs * is_sampled
