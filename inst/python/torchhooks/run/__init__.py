"""The one loop, and what its jobs share: targets, losses and the backward pass."""
