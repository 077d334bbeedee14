"""Pooling a layer's value to fewer numbers per row."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..core.padding import last_token

Pool = Callable[[Tensor, Tensor | None], Tensor]


def _token_mean(tokens: Tensor, real: Tensor | None) -> Tensor:
    if real is None:
        return tokens.mean(1)
    return tokens.masked_fill(~real[..., None], 0).sum(1) / real.sum(1, keepdim=True)


def _token_max(tokens: Tensor, real: Tensor | None) -> Tensor:
    return (tokens if real is None else tokens.masked_fill(~real[..., None], -torch.inf)).amax(1)


def _first_token(tokens: Tensor, real: Tensor | None) -> Tensor:
    return tokens[:, 0] if real is None else tokens[range(len(tokens)), real.int().argmax(1)]


# These take [row, token, unit] and the mask of real tokens.
TOKEN_POOLS: dict[str, Pool] = {
    "token_mean": _token_mean,
    "token_max": _token_max,
    "first_token": _first_token,
    "last_token": last_token,
}

OTHER_POOLS: dict[str, Callable[[Tensor], Tensor]] = {
    "spatial_mean": lambda maps: maps.mean(tuple(range(2, maps.ndim))),
    "spatial_max": lambda maps: maps.amax(tuple(range(2, maps.ndim))),
    "flatten": lambda value: value.flatten(1),
}
