"""grad_cam()'s methods, ranks and axes."""

import numpy as np
import pytest
import pytorch_grad_cam as peer
import timm
import torch
from pytorch_grad_cam.utils.model_targets import ClassifierOutputTarget
from torch import nn

import torchhooks as th
from toys import Net, linear, same

PEERS = {"gradcam": peer.GradCAM, "hirescam": peer.HiResCAM, "layercam": peer.LayerCAM}


def pooled(rank, weight, *last):
    conv = getattr(nn, f"Conv{rank}d")(1, 1, 1, bias=False)
    nn.init.ones_(conv.weight)
    pool = getattr(nn, f"AdaptiveAvgPool{rank}d")(1)
    return nn.Sequential(conv, pool, nn.Flatten(), linear(weight), *last)


def stretched(maps):
    """The grad-cam package also subtracts each map's minimum."""
    low = maps.amin((1, 2), keepdim=True)
    return (maps - low) / (maps.amax((1, 2), keepdim=True) - low)


def check_against_peer(model, layer, photos, method, scores, reshape=None):
    found = th.grad_cam(model, photos, layer, method=method)
    pixels = next(iter(th.model_input(model, photos).values()))
    whole = Net(lambda m, x: scores(m.model(x)), model=model)
    with PEERS[method](whole, [model.get_submodule(layer)], reshape) as other:
        expected = other(pixels, [ClassifierOutputTarget(own) for own in found.target])
    model.zero_grad()
    same(stretched(found), expected, atol=2e-3, rtol=0)


@pytest.mark.parametrize("method", PEERS)
def test_a_resnet_agrees_with_the_grad_cam_package(resnet, photos, method):
    check_against_peer(resnet, "layer3", photos[:2], method, lambda output: output)


@pytest.mark.parametrize("method", PEERS)
def test_a_vit_agrees_with_the_grad_cam_package(vit, photos, method):
    def on_grid(tokens):
        return tokens[:, 1:].unflatten(1, (14, 14)).permute(0, 3, 1, 2)

    layer = th.find_layers(vit, "**.2.layernorm_before")[0]
    check_against_peer(vit, layer, photos[:1], method, lambda output: output.logits, on_grid)


@pytest.mark.parametrize("last", [(), (nn.Sigmoid(), nn.Flatten(0))])
def test_a_single_logit_explains_the_class_that_it_predicts(last):
    model = pooled(2, [[1]], *last)
    x = torch.tensor([[1.0, -3], [3, -1]]).reshape(2, 1, 1, 2)
    found = th.grad_cam(model, x, "0")
    same(found[:, 0], [[0, 1], [1, 0]])
    assert (found.negative, found.label) == ([True, False], ["negative class", "positive class"])
    asked = th.grad_cam(model, x, "0", target=0)
    same(asked[:, 0], [[1, 0], [1, 0]])
    assert asked.negative is None
    assert (th.layer_gradients(model, x, "0")["0"] > 0).all()


@pytest.mark.parametrize("method", PEERS)
def test_signals_and_volumes(method):
    signal = torch.tensor([1.0, 2, 4])
    found = th.grad_cam(pooled(1, [[1], [-1]]), signal[None, None], "0", 0, method=method)
    same(found, [[0.25, 0.5, 1]])
    volume = torch.rand(2, 1, 2, 3, 4)
    found = th.grad_cam(pooled(3, [[1], [-1]]), volume, "0", 0, method=method)
    same(found, volume[:, 0] / volume.amax((2, 3, 4))[..., None, None])
    assert th.axes(found)["(model)"] == ("row", None, "height", "width")


def test_a_sound_without_a_channel_and_a_signal_with_its_channels_last():
    inner = pooled(1, [[1], [-1]])
    sound = Net(lambda m, x: m.inner(x[:, None]), inner=inner)
    found = th.grad_cam(sound, th.as_sounds([np.array([0.1, 0.2, 0.4])], 8), "inner.0", 0)
    same(found, [[0.25, 0.5, 1]])
    last = Net(lambda m, x: m.inner(x.mT), inner=inner)
    same(th.grad_cam(last, torch.tensor([[[1.0], [2], [4]]]), "inner.0", 0), [[0.25, 0.5, 1]])


def test_axes_come_from_the_layout_and_not_from_sizes():
    model = nn.Sequential(nn.Conv2d(1, 2, 1, stride=(2, 1)), nn.Flatten(), nn.Linear(16, 2))
    x = torch.randn(1, 1, 4, 4)
    coarse = (model[0](x) * model[2].weight[0].view(2, 2, 4)).sum(1, keepdim=True).relu().detach()
    expected = nn.functional.interpolate(coarse, (4, 4), mode="bilinear")[0]
    same(th.grad_cam(model, x, "0", 0, method="hirescam"), expected / expected.max())
    last = Net(lambda m, x: m.inner(x.permute(0, 3, 2, 1)), inner=model)
    found = th.grad_cam(last, x.permute(0, 3, 2, 1), "inner.0", 0, method="hirescam")
    same(found.mT, expected / expected.max())


def test_oblong_patches_keep_their_own_grid():
    """Sixteen tokens would also fill a square."""
    options = {"img_size": 16, "patch_size": (2, 8), "depth": 2}
    model = timm.create_model("vit_tiny_patch16_224", **options).eval()
    x = torch.randn(1, 3, 16, 16)
    found = th.grad_cam(model, x, "patch_embed", 0, method="hirescam")
    same(found, th.grad_cam(model, x, "patch_embed.proj", 0, method="hirescam"))


def test_what_has_no_map_is_refused():
    with pytest.raises(th.ShapeError, match="neither feature maps"):
        th.grad_cam(pooled(2, [[1]]), torch.ones(1, 1, 2, 2), "3")
    with pytest.raises(th.InputError, match="attribution"):
        th.grad_cam(nn.Sequential(nn.Embedding(2, 2)), torch.ones(1, 2).long(), "0")
    with pytest.raises(th.ArgumentError, match="hirescam"):
        th.grad_cam(pooled(2, [[1]]), torch.ones(1, 1, 2, 2), "0", method="scorecam")
