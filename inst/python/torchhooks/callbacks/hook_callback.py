"""`HookCallback`: hooks that last for one fit.

fastai sends no event when a fit fails. So while a Learner has one of our callbacks, its
`_with_events` is wrapped in order to remove the hooks.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from fastai.callback.core import Callback
from torch import nn

from ..hooks.hook import Hooks, hook_outputs
from ..modules.layers import Layers, distinct, is_container, is_leaf, is_parametrization, walk
from ..modules.models import as_module, is_model
from ..utils.errors import check_count, check_function, index_origin, position
from ..utils.switches import setting
from ..utils.types import Model
from ..values.selection import Selection, as_selection, select_layers


class HookCallback(Callback):
    """A fastai callback that calls `hook(module, input, output)` for some layers during a fit.

    A fit that fails leaves no hook behind. After a fit, the attribute `hooks` has what was kept.

    Args:
        modules: The layers to hook, as a list of modules or as addresses or globs. By default,
            every layer that has parameters of its own.
        every: Fire on every so many training batches, starting with the first, and on no validation
            batch. By default it fires on all batches of both kinds.
        remove_end: Whether to take the hooks off after the fit. Otherwise they stay until `remove`.
        is_forward: Whether to hook the forward pass. Otherwise the hook gets the gradients.
        detach: Whether to detach the values from the autograd graph.
        cpu: Whether to move the values to the CPU.
        include_paramless: Whether the default `modules` include layers without parameters.
        hook: The function to call, which a subclass may define as a method instead. Without one,
            the outputs, or their gradients, are stored.
    """

    hook: Any = None
    hooks: Any = None
    # Whether its maker counts from 0 or 1. It is kept, as a fit is not called through this package.
    _index_origin = 0

    def __init__(
        self,
        modules: Model | Layers = None,
        every: int | None = None,
        remove_end: bool = True,
        is_forward: bool = True,
        detach: bool = True,
        cpu: bool = True,
        include_paramless: bool = False,
        hook: Callable[..., Any] | None = None,
    ) -> None:
        super().__init__()
        self.modules = modules
        self._index_origin = index_origin.get()
        self.every = None if every is None else check_count(every, "every")
        self.remove_end, self.is_forward = remove_end, is_forward
        self.detach, self.cpu, self.include_paramless = detach, cpu, include_paramless
        if hook is not None:
            check_function(hook, "hook")
            self.hook = hook

    def __setattr__(self, name: str, value: object) -> None:
        if name == "learn":  # a Learner sets this when it adds or removes a callback
            _remove_cleanup(vars(self).get("learn"), self)
            _add_cleanup(value)
        super().__setattr__(name, value)

    def _chosen_layers(self) -> Selection:
        model, modules = as_module(self.learn), self.modules
        if modules is None:
            layers = distinct(walk(model)).items()
            return as_selection({n: m for n, m in layers if self._is_default(n, m)})
        if is_model(modules):
            modules = list(select_layers(modules).values())
        if isinstance(modules, Mapping):
            return select_layers(modules)
        listed = list(modules) if isinstance(modules, Iterable) else [modules]
        if isinstance(modules, str) or all(isinstance(item, str) for item in listed):
            return select_layers(model, modules)
        paths = {id(module): name for name, module in distinct(walk(model)).items()}
        chosen = select_layers({str(position(place)): m for place, m in enumerate(listed)})
        return as_selection({paths.get(id(m), address.path): m for address, m in chosen.items()})

    def _is_default(self, name: str, module: nn.Module) -> bool:
        """Return whether a layer is hooked when no `modules` are named."""
        # MultiheadAttention uses the weights of its output projection without calling the layer.
        never_called = isinstance(module, nn.modules.linear.NonDynamicallyQuantizableLinear)
        if never_called or is_container(module) or is_parametrization(name):
            return False
        if is_leaf(module):
            return self.include_paramless or next(module.parameters(), None) is not None
        return next(module.parameters(recurse=False), None) is not None

    def remove(self) -> None:
        """Take the hooks off the model. What they captured stays readable."""
        if self.hooks is not None:
            self.hooks.remove()

    def before_fit(self) -> None:
        self.remove()
        with setting(index_origin, self._index_origin):
            layers = self._chosen_layers()
            if self.hook is None:
                self.hooks = hook_outputs(layers, self.detach, self.cpu, grad=not self.is_forward)
            else:
                self.hooks = Hooks(layers, self.hook, self.is_forward, self.detach, self.cpu)
        if self.every is not None:
            self.hooks.pause()

    def before_batch(self) -> None:
        if self.every is not None and self.training and self.train_iter % self.every == 0:
            self.hooks.resume()

    def after_batch(self) -> None:
        if self.every is not None:
            self.hooks.pause()

    def after_fit(self) -> None:
        if self.remove_end:
            self.remove()

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        _add_cleanup(state.get("learn"))  # a Learner that version 0.1 exported has no cleanup

    def __getstate__(self) -> dict[str, Any]:
        """Leave hooks, activations and unpicklable functions out of an exported Learner."""
        state = dict(super().__getstate__(), hooks=None)
        if not getattr(self.hook, "pickles", True):
            del state["hook"]
        return state


class _Unhooking:
    """A replacement for one Learner's `_with_events` that removes our hooks when a fit fails.

    fastai sends no event when a fit fails, so a callback cannot clean up by itself.
    """

    def __init__(self, learn: Any) -> None:
        self._learn = learn

    def __call__(
        self, run: Callable[[], object], event_type: str, *args: Any, **kwargs: Any
    ) -> Any:
        learn = self._learn
        try:
            return type(learn)._with_events(learn, run, event_type, *args, **kwargs)
        except BaseException:
            if event_type == "fit":
                for callback in _hook_callbacks(learn):
                    callback.remove()
            raise


def _hook_callbacks(learn: Any) -> list[HookCallback]:
    return [callback for callback in learn.cbs if isinstance(callback, HookCallback)]


def _add_cleanup(learn: Any) -> None:
    if learn is not None:
        vars(learn).setdefault("_with_events", _Unhooking(learn))


def _remove_cleanup(learn: Any, leaving: HookCallback) -> None:
    """Give the Learner its own `_with_events` back, if the last of our callbacks is leaving."""
    has_cleanup = learn is not None and isinstance(vars(learn).get("_with_events"), _Unhooking)
    if has_cleanup and all(callback is leaving for callback in _hook_callbacks(learn)):
        del vars(learn)["_with_events"]
