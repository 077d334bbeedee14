"""Look inside PyTorch and fastai models.

What you get back is what the layer computed, and your model is as you left it. The names in
`__all__` are the public interface; the subpackages are internal.
"""

from .core.errors import TorchhooksError, TorchhooksWarning
from .core.layers import find_layers
from .core.tensors import to_array, to_tensor
from .hooks.hook import Hook, Hooks, hook_output, hook_outputs
from .hooks.lifetime import activations, list_hooks, pause_hooks, remove_hooks, reset_hooks, resume_hooks
from .hub.load import class_labels, load_model
from .run.loop import run_model
from .summary.info import count_activations, count_macs, layer_info
from .summary.params import count_params, has_params, total_params
from .summary.sizes import dummy_eval, model_sizes, num_features_model

__version__ = "0.1.0"
