"""Capturing, and taking statistics of, every leaf of ResNet-18."""

import copy
from typing import Any

import torch
import torchlens
import torchvision
from fastai.callback import hook as fastai

import torchhooks as th
from measure import compare

torch.set_grad_enabled(False)
bare, x = torchvision.models.resnet18().eval(), torch.randn(16, 3, 224, 224)
names = th.find_layers(bare, leaves=True)


def leaves(model: Any) -> list[Any]:
    return [model.get_submodule(name) for name in names]


def hooked(attach: Any) -> Any:
    model = copy.deepcopy(bare)
    hooks = attach(model)
    return lambda: (model(x), hooks)[1]


def clone_hooks(model: Any) -> dict[Any, Any]:
    """Keeps every call, as ours do."""
    kept: dict[Any, Any] = {}
    model.register_forward_pre_hook(lambda *_: kept.clear())
    for leaf in leaves(model):
        leaf.register_forward_hook(lambda m, i, o: kept.update({len(kept): o.clone()}))
    return kept


def our_hooks(model: Any) -> Any:
    return th.hook_outputs(model, layers=names)


def statistics(hist: bool) -> Any:
    return hooked(lambda model: th.hook_stats(model, names, hist=hist, training_only=False))


def their_statistics(hist: bool) -> Any:
    return hooked(lambda model: fastai.Hooks(leaves(model), fastai.ActivationStats(hist).hook))


expected = list(hooked(clone_hooks)().values())
torch.testing.assert_close(list(th.activations(hooked(our_hooks)()).values()), expected)
for row, value in zip(statistics(True)().rows(), expected, strict=True):
    exact = (value.double().mean(), value.double().std(), (value.abs() <= 0.05).double().mean())
    torch.testing.assert_close(
        (row.mean, row.sd, row.near_zero), tuple(map(float, exact)), atol=1e-6, rtol=1e-5
    )
del expected

compare(
    "Capture, pass after pass",
    {
        "bare forward pass": lambda: bare(x),
        "torchhooks": hooked(our_hooks),
        "fastai (wrong values)": hooked(lambda model: fastai.hook_outputs(leaves(model))),
        "clone hooks": hooked(clone_hooks),
    },
    rounds=21,
)
compare(
    "Statistics",
    {
        "bare forward pass": lambda: bare(x),
        "torchhooks": statistics(False),
        "fastai": their_statistics(False),
        "torchhooks, histograms": statistics(True),
        "fastai, histograms": their_statistics(True),
    },
    rounds=21,
)
compare(
    "Capture, a first pass on a fresh copy",
    {
        "clone hooks": lambda: hooked(clone_hooks)(),
        "torchhooks": lambda: hooked(our_hooks)(),
    },
    rounds=21,
)
# Last and by itself, since it patches torch for the rest of the process.
compare(
    "Capture by TorchLens",
    {"bare forward pass": lambda: bare(x), "TorchLens": lambda: torchlens.trace(bare, x)},
    5,
)
