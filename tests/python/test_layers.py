import pytest
import torch
from torch import nn

import torchhooks as th
from toys import Net


@pytest.fixture
def model():
    def block():
        return nn.Sequential(nn.Linear(2, 2), nn.ReLU())

    return Net(None, stem=nn.Conv1d(1, 1, 1), blocks=nn.ModuleList([block(), block()]))


@pytest.mark.parametrize(
    ("layers", "expected"),
    [
        (None, ["stem", "blocks.0", "blocks.1"]),
        ("blocks", ["blocks.0", "blocks.1"]),
        ("blocks.*.0", ["blocks.0.0", "blocks.1.0"]),
        ("**.1", ["blocks.0.1", "blocks.1", "blocks.1.1"]),
        ("**.stem", ["stem"]),
        (["blocks.1", "s*", "stem"], ["stem", "blocks.1"]),
    ],
)
def test_selection(model, layers, expected):
    assert th.hook_outputs(model, layers=layers).layers == expected


def test_no_match_suggests_near_names(model):
    with pytest.raises(LookupError, match="Did you mean 'stem'"):
        th.hook_outputs(model, layers=["blocks.0", "stme"])


def test_wrapper_prefixes_are_left_out(model):
    model.stem = torch.compile(model.stem, backend="eager")
    wrapped = nn.DataParallel(torch.compile(model, backend="eager"))
    assert th.find_layers(wrapped, type="Conv1d") == ["stem"]


def test_find_layers_filters(model):
    model.blocks[0].requires_grad_(False)
    assert th.find_layers(model, "blocks.**", leaves=True, trainable=True) == ["blocks.1.0"]
    assert th.find_layers(model, trainable=False) == ["blocks.0", "blocks.0.0"]
    assert th.find_layers(model, type=[nn.ReLU, "_ConvNd"]) == ["stem", "blocks.0.1", "blocks.1.1"]


def test_very_deep_nesting_is_refused():
    model = nn.ReLU()
    for _ in range(300):
        model = nn.Sequential(model)
    with pytest.raises(th.TorchhooksError, match="more than 200 levels"):
        th.find_layers(model)
