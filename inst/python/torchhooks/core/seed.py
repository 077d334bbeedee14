"""`set_seed`."""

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
