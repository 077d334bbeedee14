import copy

import pytest
import timm
import torch
from captum.attr import LayerAttribution, LayerGradCam
from PIL import Image
from torch import nn

import torchhooks as th
from toys import Net, in_place_model, rows, same


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize(
    ("target", "expected"),
    [
        (None, [[1, 0], [0, 1]]),
        (1, [[0, 0], [0, 1]]),
        ([1, 0], [[0, 0], [0, 0]]),
        (lambda output: output.square().sum(1), [[6, 0], [0, 4]]),
    ],
)
def test_by_hand_through_an_in_place_layer(target, expected, frozen):
    model = in_place_model().requires_grad_(not frozen)
    same(th.layer_gradients(model, rows(3, -1), "0", target, batch_size=1)["0"], expected)
    assert (model[0].weight.grad, model[0].weight.requires_grad) == (None, not frozen)


def test_a_frozen_language_model_explains_each_rows_next_token(gpt2):
    frozen, prompts = copy.deepcopy(gpt2).requires_grad_(False), ["Hello", "One two three"]
    found = th.layer_gradients(frozen, prompts, ["transformer.wte", "transformer.ln_f"], 7)
    same(found["transformer.ln_f"][[0, 1], [0, 2]], gpt2.lm_head.weight[[7, 7]])
    assert found["transformer.wte"][1].all()


def test_layers_with_equal_gradients_get_tensors_of_their_own():
    model = nn.Sequential(nn.Linear(1, 2), nn.Identity())
    found = th.layer_gradients(model, rows(1, 2), None, lambda output: output.sum(1))
    found["0"].zero_()
    same(found["1"], torch.ones(2, 2))


def test_targets_by_label(resnet, photos):
    by_label, by_index = (
        th.layer_gradients(resnet, photos[0], "fc", t)["fc"] for t in ("Tabby", 281)
    )
    assert by_label.nonzero().tolist() == by_index.nonzero().tolist() == [[0, 281]]
    for target, message in (
        ("tabbi", "Did you mean 'tabby'"),
        ("crane", "are all"),
        (1000, "no class"),
    ):
        with pytest.raises(th.TorchhooksError, match=message):
            th.layer_gradients(resnet, photos[0], "fc", target)


def test_a_layer_that_the_target_ignores_is_reported():
    model = Net(lambda m, x: (m.a(x), m.b(x))[1], a=nn.Linear(1, 1), b=nn.Linear(1, 1))
    with pytest.warns(th.TorchhooksWarning, match="'a': the target does not depend"):
        assert list(th.layer_gradients(model, rows(1))) == ["b"]


@pytest.mark.parametrize("layer", ["layer4", "layer3.1.conv2"])
def test_grad_cam_agrees_with_captum(resnet, photos, layer):
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(resnet))
    x = torch.stack([transform(Image.open(path)) for path in photos])
    peer = LayerGradCam(resnet, resnet.get_submodule(layer))
    coarse = peer.attribute(x, resnet(x).argmax(1), relu_attributions=True)
    expected = LayerAttribution.interpolate(coarse, (224, 224), "bilinear")[:, 0]
    found = th.grad_cam(resnet, photos, layer, batch_size=3)
    same(found, expected / expected.amax((1, 2), keepdim=True), atol=1e-4, rtol=1e-3)
    assert found.label[1] == "espresso"


def test_grad_cam_finds_each_object(resnet, photos, tmp_path):
    pair = Image.new("RGB", (236, 236), "grey")
    pair.paste(Image.open(photos[0]).crop((80, 0, 380, 300)).resize((118, 118)), (0, 0))
    pair.paste(Image.open(photos[1]).crop((100, 0, 500, 400)).resize((118, 118)), (118, 118))
    pair.save(tmp_path / "pair.png")
    maps = th.grad_cam(resnet, [tmp_path / "pair.png"] * 2, "layer4", ["tabby", "espresso"])
    cat, cup = (divmod(int(each.argmax()), 224) for each in maps)
    assert max(cat) < 112 < min(cup)
    same(maps.image[0, :, -1, 0], [128 / 255] * 3, atol=1e-3, rtol=0)


def test_grad_cam_on_patch_tokens():
    model = timm.create_model("vit_tiny_patch16_224", img_size=(32, 48), depth=2).eval()
    x, kept = torch.randn(1, 3, 32, 48), []
    handle = model.blocks[1].norm1.register_forward_hook(lambda m, i, o: kept.append(o))
    gradient = torch.autograd.grad(model(x)[0, 5], kept)[0]
    handle.remove()
    coarse = (kept[0][0, 1:] @ gradient[0, 1:].mean(0)).relu().view(1, 1, 2, 3)
    expected = nn.functional.interpolate(coarse, (32, 48), mode="bilinear")[0]
    same(
        th.grad_cam(model, x, "blocks.1.norm1", 5), expected / expected.max(), atol=1e-4, rtol=1e-3
    )
    with pytest.warns(th.TorchhooksWarning, match="blank"):
        th.grad_cam(model, x, "blocks.1")


def test_a_target_that_mixes_the_rows_is_named():
    model, x = nn.Sequential(nn.Linear(1, 2)), torch.ones(3, 1)
    th.layer_gradients(model, x, target=torch.sum)
    with pytest.warns(th.TorchhooksWarning, match="1 number for 3 rows"):
        th.layer_gradients(model, x, target=torch.mean)
