"""fastai callbacks. Only this package imports fastai, and only on first use."""

from ..utils.packages import require
from .hook_callback import HookCallback
from .stats_callback import ActivationStats

require("fastai.learner", "fastai")

__all__ = ["ActivationStats", "HookCallback"]
