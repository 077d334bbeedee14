"""fastai callbacks. Only this package imports fastai, and only on first use."""

from ..core.packages import require

require("fastai.learner", "fastai")

from .hook_callback import HookCallback  # noqa: E402
from .stats_callback import ActivationStats  # noqa: E402

__all__ = ["ActivationStats", "HookCallback"]
