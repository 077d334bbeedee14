"""Capturing, and taking statistics of, every leaf of ResNet-18."""

import os
from functools import partial
from typing import Any

import torch
import torchvision

import torchhooks as th
from measure import compare_apart

torch.set_grad_enabled(False)
model, x = torchvision.models.resnet18().eval(), torch.randn(16, 3, 224, 224)
names = th.find_layers(model, leaves=True)
leaves = [model.get_submodule(name) for name in names]


class CloneHooks(list[torch.Tensor]):
    """Written by hand, and keeping every call of the latest pass as ours do."""

    def __init__(self) -> None:
        self.handles = [model.register_forward_pre_hook(lambda *_: self.clear())]
        for leaf in leaves:
            self.handles.append(leaf.register_forward_hook(lambda m, i, o: self.append(o.clone())))

    def remove(self) -> None:
        for handle in self.handles:
            handle.remove()


def capture() -> Any:
    return th.hook_outputs(model, layers=names)


def statistics(hist: bool) -> Any:
    return th.hook_stats(model, names, hist=hist, training_only=False)


def fastai(hist: bool | None = None) -> Any:
    from fastai.callback import hook

    if hist is None:
        return hook.hook_outputs(leaves)
    return hook.Hooks(leaves, hook.ActivationStats(hist).hook)


def passes(attach: Any = list, *args: Any) -> Any:
    hooks = attach(*args)
    return lambda: (model(x), hooks)


def passes_with_reset() -> Any:
    hooks = capture()
    return lambda: (hooks.reset(), model(x))


def first_passes(attach: Any) -> Any:
    return lambda: passes(attach)()[1].remove()


def check() -> None:
    expected = CloneHooks()
    with capture() as hooks, statistics(True) as stats:
        model(x)
    expected.remove()
    torch.testing.assert_close(list(th.activations(hooks).values()), list(expected))
    for row, value in zip(stats.rows(), expected, strict=True):
        exact = value.double().mean(), value.double().std(), (value.abs() <= 0.05).double().mean()
        found = torch.tensor([row.mean, row.sd, row.near_zero], dtype=torch.float64)
        torch.testing.assert_close(found, torch.stack(exact), atol=1e-6, rtol=1e-5)


if __name__ == "__main__":
    check()
    compare_apart(
        "Capture, pass after pass",
        {
            "bare forward pass": passes,
            "torchhooks": partial(passes, capture),
            "torchhooks, reset before each pass": passes_with_reset,
            "fastai (wrong values)": partial(passes, fastai),
            "clone hooks": partial(passes, CloneHooks),
        },
    )
    compare_apart(
        "Attach, capture once, remove",
        {
            "clone hooks": partial(first_passes, CloneHooks),
            "torchhooks": partial(first_passes, capture),
        },
    )
    compare_apart(
        "Statistics",
        {
            "bare forward pass": passes,
            "torchhooks": partial(passes, statistics, False),
            "fastai": partial(passes, fastai, False),
            "torchhooks, histograms": partial(passes, statistics, True),
            "fastai, histograms": partial(passes, fastai, True),
        },
    )
    # Much of a bare pass is page faults, which flatters any overhead. This takes them away.
    os.environ.update(MALLOC_MMAP_THRESHOLD_=str(2**32), MALLOC_TRIM_THRESHOLD_=str(2**33))
    compare_apart(
        "With an allocator that keeps its memory",
        {
            "bare forward pass": passes,
            "torchhooks, capture": partial(passes, capture),
            "clone hooks": partial(passes, CloneHooks),
            "torchhooks, statistics": partial(passes, statistics, False),
            "torchhooks, histograms": partial(passes, statistics, True),
        },
    )
