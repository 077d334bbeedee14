"""The selector "(blocks)", and the layer that a class map takes by default."""

import pytest
import timm
import torch
import transformers as hf
from torch import nn
from torchvision import models

import torchhooks as th
from tiny import tiny
from toys import Net, same


def hf_model(kind):
    return lambda: hf.AutoModel.from_config(hf.AutoConfig.for_model(kind))


def regnet():
    with torch.device("cpu"):  # it computes its widths, for which torch 2.6 has no meta kernel
        return timm.create_model("regnety_002")


@pytest.mark.parametrize(
    ("make", "types", "count"),
    [
        (models.resnet18, "BasicBlock", 8),
        (models.mobilenet_v2, "InvertedResidual", 17),
        (models.convnext_tiny, "CNBlock", 18),
        (models.swin_t, "SwinTransformerBlock", 12),
        (models.vit_b_32, "EncoderBlock", 12),
        (lambda: timm.create_model("mixer_s32_224"), "MixerBlock", 8),
        (regnet, "Bottleneck", 13),
        (
            lambda: timm.create_model("efficientnet_b0"),
            "DepthwiseSeparableConv InvertedResidual",
            16,
        ),
        (hf_model("resnet"), "ResNetBottleNeckLayer", 16),
        (hf_model("t5"), "T5Block", 12),
        (hf_model("whisper"), "WhisperEncoderLayer WhisperDecoderLayer", 8),
        (hf_model("jamba"), "JambaMambaDecoderLayer JambaAttentionDecoderLayer", 32),
        (lambda: tiny("mixtral"), "MixtralDecoderLayer", 2),
        (lambda: tiny("llama", num_hidden_layers=1), "LlamaDecoderLayer", 1),
        (nn.Transformer, "TransformerEncoderLayer TransformerDecoderLayer", 12),
    ],
)
def test_the_blocks_are_those_that_the_architectures_authors_call_so(make, types, count):
    with torch.device("meta"):
        model = make()
    expected = [
        path for path, layer in model.named_modules() if type(layer).__name__ in types.split()
    ]
    with th.hook_outputs(model, layers="(blocks)") as hooks:
        assert hooks.layers == expected
    assert len(expected) == count


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.u, self.v = nn.Linear(3, 3), nn.Linear(3, 3)

    def forward(self, x):
        return x + self.v(self.u(x).tanh())


class Misnamed(nn.Module):
    """Its names mislead, and it calls its blocks in another order than it defines them."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.Linear(3, 3)
        self.head, self.stem = Pair(), Pair()

    def forward(self, x):
        return self.head(self.stem(self.blocks(x)))


def test_blocks_come_in_call_order_whatever_their_names():
    model, x = Misnamed(), torch.randn(2, 3)
    assert th.find_layers(model, "(blocks)") == ["stem", "head"]
    found = th.extract_activations(model, x, "(blocks)")
    assert list(found) == ["stem", "head"]
    same(found["stem"], model.stem(model.blocks(x)))


def test_an_address_may_go_on_after_the_blocks(resnet):
    assert th.find_layers(resnet, "(blocks):input")[:2] == ["layer1.0:input", "layer1.1:input"]
    expected = [f"layer{stage}.0.downsample" for stage in (2, 3, 4)]
    assert th.find_layers(resnet, "(blocks).downsample") == expected
    with pytest.raises(th.LayerError, match=r"No layer matches 'layer1.0.conv3'"):
        th.find_layers(resnet, "(blocks).conv3")
    model = Misnamed()
    th.freeze(model, layers="(blocks)")
    assert [name for name, p in model.named_parameters() if p.requires_grad] == [
        "blocks.weight",
        "blocks.bias",
    ]


def test_a_model_without_blocks_says_so():
    with pytest.raises(th.LayerError, match="repeats no module"):
        th.find_layers(nn.Sequential(nn.Linear(2, 2), nn.ReLU(), nn.Linear(2, 2)), "(blocks)")


def flat():
    layers = nn.Conv2d(3, 4, 3), nn.Tanh(), nn.Conv2d(4, 4, 3), nn.BatchNorm2d(4), nn.ReLU(True)
    head = nn.AdaptiveAvgPool2d(1), nn.Conv2d(4, 2, 1), nn.Flatten(), nn.Softmax(1)
    return nn.Sequential(*layers, *head)


def test_a_class_map_takes_the_last_maps_that_matter(resnet, vit, photos):
    pixels = torch.randn(3, 3, 8, 8)
    last_norm = th.find_layers(vit, "(blocks).layernorm_before")[-1]
    for model, x, layer in [
        (resnet, photos, "layer4"),
        (vit, photos[:1], last_norm),
        (flat(), pixels, "4"),
    ]:
        found = th.grad_cam(model, x, batch_size=2)
        assert found.layer == layer
        same(found, th.grad_cam(model, x, layer))


def test_choosing_a_layer_adds_no_rows_to_a_recorder():
    model, x = flat(), torch.randn(3, 3, 8, 8)
    with th.Recorder(model, "0") as recorder:
        th.grad_cam(model, x, target=lambda output: output[torch.arange(3), [0, 1, 1]])
    assert th.n_samples(recorder) == {"0": 3}


def test_a_model_without_maps_is_sent_to_attribution():
    with pytest.raises(th.ArgumentError, match=r"Name one as `layer`, or use attribution\(\)"):
        th.grad_cam(nn.Linear(3, 2), torch.randn(2, 3))


def test_a_class_map_is_not_taken_at_a_gate():
    def forward(net, x):
        maps = net.conv(x)
        return net.head((maps * net.gate(maps).sigmoid()).mean((2, 3)))

    model = Net(forward, conv=nn.Conv2d(3, 4, 3), gate=nn.Conv2d(4, 1, 1), head=nn.Linear(4, 2))
    assert th.grad_cam(model, torch.randn(1, 3, 8, 8)).layer == "conv"
