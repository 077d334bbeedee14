"""`HookCallback`: hooks that last for one fit."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from fastai.callback.core import Callback
from fastai.learner import Learner
from torch import nn

from ..core.errors import check_count, check_function
from ..core.layers import distinct, is_container, is_leaf, is_parametrization, select_layers, walk
from ..core.models import as_module, is_model
from ..hooks.hook import Hooks, hook_outputs


class HookCallback(Callback):
    """Calls `hook(module, input, output)` for each of `modules` during a fit.

    Pass `hook`, or define it in a subclass; without one, outputs are stored in `hooks`. `modules`
    is a list of modules or of layer paths, by default every layer with parameters. With `every`,
    it fires on each such training batch, starting with the first, and on no validation batch.
    """

    hook: Any = None
    hooks: Any = None

    def __init__(
        self,
        modules: Any = None,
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
        self.every = None if every is None else check_count(every, "every")
        self.remove_end, self.is_forward = remove_end, is_forward
        self.detach, self.cpu, self.include_paramless = detach, cpu, include_paramless
        if hook is not None:
            check_function(hook, "hook")
            self.hook = hook

    def _chosen_layers(self) -> dict[str, nn.Module]:
        model, modules = as_module(self.learn), self.modules
        if modules is None:
            return {n: m for n, m in distinct(walk(model)).items() if self._is_default(n, m)}
        if is_model(modules):
            modules = list(select_layers(modules).values())
        if isinstance(modules, Mapping):
            return select_layers(modules)
        listed = list(modules) if isinstance(modules, Iterable) else [modules]
        if isinstance(modules, str) or all(isinstance(item, str) for item in listed):
            return select_layers(model, modules)
        paths = {id(module): name for name, module in distinct(walk(model)).items()}
        return {paths.get(id(m), name): m for name, m in select_layers(listed).items()}

    def _is_default(self, name: str, module: nn.Module) -> bool:
        unused = isinstance(module, nn.modules.linear.NonDynamicallyQuantizableLinear)
        if unused or is_container(module) or is_parametrization(name):
            return False
        if is_leaf(module):
            return self.include_paramless or next(module.parameters(), None) is not None
        return next(module.parameters(recurse=False), None) is not None

    def _new_hooks(self) -> Any:
        layers = self._chosen_layers()
        if self.hook is None:
            return hook_outputs(layers, self.detach, self.cpu, grad=not self.is_forward)
        return Hooks(layers, self.hook, self.is_forward, self.detach, self.cpu)

    def remove(self) -> None:
        """Take the hooks off the model. What they captured stays readable."""
        if self.hooks is not None:
            self.hooks.remove()

    def before_fit(self) -> None:
        self.remove()
        self.hooks = self._new_hooks()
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

    def __getstate__(self) -> dict[str, Any]:
        """An exported Learner carries no hooks, activations or functions of another language."""
        state = dict(super().__getstate__(), hooks=None)
        if getattr(self.hook, "foreign", False):
            del state["hook"]
        return state


def _unhooking(with_events: Callable[..., Any]) -> Callable[..., Any]:
    """fastai sends no event when a fit fails, so this is the one place to clean up."""

    @functools.wraps(with_events)
    def wrapper(learn: Any, run: Any, event_type: str, *args: Any, **kwargs: Any) -> Any:
        try:
            return with_events(learn, run, event_type, *args, **kwargs)
        except BaseException:
            for callback in learn.cbs if event_type == "fit" else ():
                if isinstance(callback, HookCallback):
                    callback.remove()
            raise

    return wrapper


Learner._with_events = _unhooking(Learner._with_events)
