"""Small models with known answers."""

import os
import subprocess
import sys
from pathlib import Path

import torch
from torch import nn

import torchhooks as th

HERE = Path(__file__).parent
FIXTURES = HERE.parent / "testthat" / "fixtures"


def linear(weight):
    weight = torch.tensor(weight, dtype=torch.float32)
    layer = nn.Linear(weight.shape[1], weight.shape[0], bias=False)
    layer.weight.data = weight
    return layer


def rows(*values):
    return torch.tensor(values, dtype=torch.float32).reshape(-1, 1)


def in_place_model():
    return nn.Sequential(linear([[1], [-2]]), nn.ReLU(inplace=True))


class Net(nn.Module):
    """A model from a function of (self, inputs) and named parts."""

    def __init__(self, run, **parts):
        super().__init__()
        self.run = run
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *args, **kwargs):
        return self.run(self, *args, **kwargs)


def on_output(function):
    """A forward hook that applies a function to a block's output, also if that is in a tuple."""

    def hook(module, args, output):
        if not isinstance(output, tuple):
            return function(output)
        changed = function(output[0])
        return None if changed is None else (changed, *output[1:])

    return hook


def hook_count(model):
    tables = ("_forward_hooks", "_forward_pre_hooks", "_forward_hooks_with_kwargs")
    return sum(len(getattr(module, table)) for module in model.modules() for table in tables)


def same(found, expected, **tolerance):
    expected = torch.as_tensor(expected, dtype=found.dtype, device=found.device)
    torch.testing.assert_close(torch.Tensor.as_subclass(found, torch.Tensor), expected, **tolerance)


def fingerprint(model):
    """Everything that looking must leave alone."""
    return (
        [module.training for module in model.modules()],
        [value.tolist() for value in model.state_dict().values()],
        [(p.requires_grad, p.grad is None) for p in model.parameters()],
        torch.get_rng_state().tolist(),
        hook_count(model),
    )


def python(*args, **options):
    """Start another Python that finds the package and these toys."""
    path = os.pathsep.join([str(Path(th.__file__).parents[1]), str(HERE)])
    env = {**os.environ, "PYTHONPATH": path, "OMP_NUM_THREADS": "1"}
    return subprocess.Popen([sys.executable, *map(str, args)], env=env, **options)


def tiny_learner(model=None, path="."):
    from fastai.data.all import DataLoader, DataLoaders
    from fastai.learner import Learner

    x = torch.randn(50, 3)
    pairs = list(zip(x, x.sum(1, keepdim=True), strict=True))
    loaders = DataLoaders(DataLoader(pairs[:40], bs=4), DataLoader(pairs[40:], bs=5), device="cpu")
    model = model or nn.Sequential(nn.Linear(3, 5), nn.ReLU(inplace=True), nn.Linear(5, 1))
    learn = Learner(loaders, model, loss_func=nn.MSELoss(), path=path)
    learn.remove_cbs([cb for cb in learn.cbs if cb.name == "progress"])
    learn.logger = lambda *_: None
    return learn


def exact_dictionary(width, k=None):
    """Its features are the two signs of a rotation, so without `k` it rebuilds any vector."""
    generator = torch.Generator().manual_seed(0)
    rotation = torch.linalg.qr(torch.randn(width, width, generator=generator))[0]
    decoder, shift = torch.cat([rotation, -rotation]), torch.full((width,), 0.01)
    return th.Dictionary(decoder.T, decoder, -shift @ decoder.T, shift, k)
