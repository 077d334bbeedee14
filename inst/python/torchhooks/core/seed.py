"""Seeding random numbers."""

import random

import numpy as np
import torch

from .errors import check_count


def set_seed(seed: int) -> None:
    """Seed Python's, NumPy's and torch's random numbers, on every device.

    >>> set_seed(1)
    >>> first = torch.rand(1)
    >>> set_seed(1)
    >>> torch.equal(torch.rand(1), first)
    True
    """
    seed = check_count(seed, "seed", -(2**31)) % 2**32
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def seed_device(device: torch.device, seed: int) -> None:
    """Seed only what a run on that device draws from. A GPU that has not started keeps its seed."""
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed_all(seed)
    elif device.type == "mps":
        torch.mps.manual_seed(seed)
