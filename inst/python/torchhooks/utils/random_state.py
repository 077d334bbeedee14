"""Seeding random numbers, and leaving their state as it was."""

import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch

from .errors import check_count


def set_seed(seed: int) -> None:
    """Seed Python's, NumPy's and torch's random numbers, on every device.

    Args:
        seed: A whole number of at least -2**31. It is taken modulo 2**32.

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


def random_state(device: torch.device) -> tuple[Any, ...]:
    """Return a value that changes whenever a random number is drawn."""
    states = [torch.get_rng_state()]
    if device.type == "cuda":
        states.append(torch.cuda.get_rng_state(device))
    elif device.type == "mps":
        states.append(torch.mps.get_rng_state())
    _, keys, position, *_ = np.random.get_state()
    return random.getstate(), bytes(keys), position, [state.numpy().tobytes() for state in states]


@contextmanager
def kept_random_state() -> Iterator[None]:
    """Restore Python's, NumPy's and torch's random state after the block."""
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    with torch.random.fork_rng(devices=gpus, device_type="cuda"), ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        if torch.backends.mps.is_available():
            stack.callback(torch.mps.set_rng_state, torch.mps.get_rng_state())
        yield
