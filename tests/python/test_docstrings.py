"""Each public function has an example, which must print what it says."""

import doctest
import inspect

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
