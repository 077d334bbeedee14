"""Each public function explains its arguments, and has an example that prints what it says."""

import doctest
import inspect
import re

import pytest
import torch
from torch import nn

import torchhooks as th

MAKERS = ("Hook", "Hooks", "Recorder", "Runner", "Snapshot")
NAMES = [name for name in th.__all__ if name[0].islower() or name in MAKERS]


@pytest.mark.parametrize("name", NAMES)
def test_example(name, resnet, gpt2, photos, tmp_path, monkeypatch):
    text = inspect.getdoc(getattr(th, name))
    assert "\n>>> " in text
    monkeypatch.chdir(tmp_path)
    given = {own: getattr(th, own) for own in th.__all__} | {
        "torch": torch,
        "nn": nn,
        "model": nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3)),
        "x": torch.randn(20, 4),
        "y": torch.randint(3, (20,)),
        "resnet": resnet,
        "gpt2": gpt2,
        "photos": photos,
    }
    report = []
    example = doctest.DocTestParser().get_doctest(text, given, name, None, None)
    failures = doctest.DocTestRunner(verbose=False).run(example, out=report.append).failed
    assert not failures, "".join(report)


def methods(kind):
    public = inspect.getmembers(kind, inspect.isfunction)
    return [f for name, f in public if name[0] != "_" and f.__module__.startswith("torchhooks.")]


CALLABLES = [getattr(th, name) for name in NAMES] + [th.HookCallback, th.ActivationStats, th.Table]
CALLABLES += [method for name in MAKERS for method in methods(getattr(th, name))]


@pytest.mark.parametrize("function", CALLABLES, ids=lambda function: function.__qualname__)
def test_every_argument_is_explained(function):
    text = inspect.getdoc(function) or ""
    explained = re.findall(r"^    \*{0,2}(\w+): \S", text, re.MULTILINE)
    assert set(inspect.signature(function).parameters) - {"self", *explained} == set()


def test_every_export_opens_with_a_sentence():
    for name in th.__all__:
        opening = inspect.getdoc(getattr(th, name)).split("\n\n")[0]
        assert re.fullmatch(r"[A-Z]\w* .*\.", opening, re.DOTALL), name
