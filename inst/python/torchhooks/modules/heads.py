"""The layers that give a score for each token of a large vocabulary, and are costly for that."""

from torch import nn

_FEWEST_TOKENS, _WIDENING = 4096, 8


def vocabulary_heads(model: nn.Module) -> list[nn.Linear]:
    """Return the linear layers that widen their input far more than any MLP does."""
    return [
        module
        for module in model.modules()
        if type(module) is nn.Linear
        and module.out_features >= max(_FEWEST_TOKENS, _WIDENING * module.in_features)
    ]
