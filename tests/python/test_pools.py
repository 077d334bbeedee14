"""Grids and random projections as pools, against plain torch and the distances they keep."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import torchhooks as th


class ChannelsLast(nn.Module):
    def forward(self, x):
        return x.permute(0, 2, 3, 1)


NET = nn.Sequential(nn.Conv2d(3, 4, 1), ChannelsLast(), nn.Linear(4, 2))


@given(st.integers(1, 9), st.integers(2, 12), st.integers(2, 12))
def test_a_grid_is_adaptive_pooling_wherever_the_channels_are(n, height, width):
    x = torch.randn(3, 3, height, width)
    found = th.extract_activations(NET, x, ["0", "1"], th.pool_grid(n))
    for value in found.values():
        assert_close(value, F.adaptive_avg_pool2d(NET[0](x), n).flatten(1))


def test_a_grid_of_patches_leaves_out_the_class_token(vit, photos):
    first = th.find_layers(vit, type="ViTLayer")[0]
    patches = th.extract_activations(vit, photos, first)[first][:, 1:]
    expected = F.avg_pool2d(patches.mT.unflatten(2, (14, 14)), 7).flatten(1)
    assert_close(th.extract_activations(vit, photos, first, th.pool_grid(2))[first], expected)


def test_a_projection_is_linear_keeps_distances_and_follows_its_seed_alone():
    def projected(x, seed=1, **options):
        return th.extract_activations(
            NET, x, "0", th.pool_random(400, seed), what="input", **options
        )["0"]

    x = torch.rand(12, 3, 30, 30)
    found = projected(x)
    assert (torch.pdist(found) / torch.pdist(x.flatten(1)) - 1).abs().max() < 4 / 800**0.5
    th.set_seed(9)
    assert_close(
        projected(x[:6] - 2 * x[6:], batch_size=1), found[:6] - 2 * found[6:], atol=1e-4, rtol=0
    )
    assert not torch.allclose(projected(x, 2), found)


def test_a_projection_never_changes():
    """Stores and papers rely on the features of a seed."""
    found = th.extract_activations(
        nn.Sequential(nn.Identity()), torch.eye(2), pool=th.pool_random(3)
    )
    assert (2 * found["0"]).tolist() == [[0, -1, -1], [0, 1, -1]]


def test_texts_are_projected_without_padding_and_have_no_grid(minilm):
    texts, pool = ["a b c d", "a"], th.pool_random(8)
    with pytest.warns(th.TorchhooksWarning, match="differ in shape"):
        found = th.extract_activations(minilm, texts, "encoder", pool)["encoder"]
    alone = th.extract_activations(minilm, texts[1:], "encoder", pool)["encoder"]
    assert_close(found[1:], alone, atol=1e-4, rtol=0)
    with pytest.raises(th.CaptureError, match="needs maps"):
        th.extract_activations(minilm, texts, "encoder", th.pool_grid(2))


def test_recorders_and_stores_take_them_and_stores_know_their_settings(tmp_path):
    x, pools = torch.randn(5, 3, 4, 4), {"0": th.pool_grid(2), "2": th.pool_random(6)}
    expected = th.extract_activations(NET, x, ["0", "2"], pools)
    with th.Recorder(NET, ["0", "2"], pool=pools) as recorder:
        NET(x[:2]), NET(x[2:])
    store = th.extract_activations(NET, x, ["0", "2"], pools, path=tmp_path / "s")
    for found in (th.activations(recorder), th.read_activations(store)):
        assert_close(dict(found), dict(expected))
    for other in ({"0": th.pool_grid(3)}, {"2": th.pool_random(6, 2)}):
        with pytest.raises(th.StoreError, match="settings"):
            th.extract_activations(NET, x, ["0", "2"], pools | other, path=store)
