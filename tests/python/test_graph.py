from itertools import pairwise

import pytest
import timm
import torch
from torch import nn

import torchhooks as th
from tiny import tiny
from toys import same

TEXTS = ["w1 w2 w3", "w4 w5 w6"]


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.Sequential(nn.Conv2d(1, 2, 1), nn.ReLU(inplace=True))
        self.middle, self.nothing, self.up = nn.Conv2d(2, 2, 1), nn.Identity(), nn.Conv2d(4, 1, 1)

    def forward(self, x):
        assert not x.isnan().any()
        skip = self.down(x)
        deep = self.nothing(self.middle(skip))
        deep += 1
        return self.up(torch.cat([skip, deep], 1))


def test_the_edges_are_the_flow_of_tensors():
    chain = ["(model):input", "down.0", "down.1", "middle", "nothing", "(model):add"]
    chain += ["(model):cat", "up", "(model)"]
    graph = th.model_graph(UNet(), torch.zeros(3, 1, 4, 4))
    assert [node.layer for node in graph.nodes] == chain
    assert set(graph.edges) == {*pairwise(chain), ("down.1", "(model):cat")}
    assert graph.nodes[6] == ("(model):cat", "operation", "cat", 1, (3, 4, 4, 4))
    assert ("down", "(model):cat") in th.model_graph(UNet(), depth=1).edges


def test_a_model_without_weights_has_the_same_graph(resnet):
    graph = th.model_graph(resnet)
    assert th.model_graph(timm.create_model("resnet18").to("meta")) == graph
    feeding = [source for source, target in graph.edges if target == "layer2.0:add"]
    assert feeding == ["layer2.0.bn2", "layer2.0.downsample.1"]
    inner = [node for node in graph.nodes if node.kind in ("module", "operation")]
    found = th.extract_activations(resnet, torch.zeros(1, 3, 224, 224), [n.layer for n in inner])
    assert {name: value.shape for name, value in found.items()} == {n.layer: n.shape for n in inner}


def test_the_drawing_folds_repeats_and_keeps_skips():
    with torch.device("meta"):
        drawing = th.model_graph(timm.create_model("resnet50")).drawing
    blocks = ["2 like layer1.1", "3 like layer2.1", "5 like layer3.1", "2 like layer4.1"]
    assert list(dict.fromkeys(box.block for box in drawing.boxes if box.block)) == blocks
    sums = [place for place, box in enumerate(drawing.boxes) if ":add" in box.label]
    assert len(drawing.boxes) < 30
    assert [sum(to == place for _, to in drawing.edges) for place in sums] == [2] * 8


def layers_of(model, x=TEXTS, block=1):
    return {p.part: p.layer for p in th.transformer_parts(model, x) if p.block == block}


@pytest.mark.parametrize(
    "name", ["gpt2", "llama", "gemma2", "gptj", "gpt_neox", "bloom", "opt", "granite", "mixtral"]
)
def test_a_blocks_parts_add_up_to_its_output(name):
    model = tiny(name)
    layers = layers_of(model)
    found = th.extract_activations(model, TEXTS, list(layers.values()))
    stream = sum(found[layers[part]] for part in ("block_input", "attention", "mlp"))
    same(stream, found[layers["block_output"]])
    assert ("neurons" in layers) == (name != "mixtral")
    if "neurons" in layers:
        assert found[layers["neurons"]].shape[2] in (48, 128)


def test_the_parts_of_known_blocks():
    assert layers_of(tiny("gpt2"), None) == {
        "block_input": "h.1:input",
        "attention": "h.1.attn",
        "pattern": "h.1.attn:pattern",
        "heads": "h.1.attn:heads",
        "mlp": "h.1.mlp",
        "neurons": "h.1.mlp.act",
        "block_output": "h.1",
    }
    assert layers_of(tiny("albert"))["pattern"].endswith("attention:pattern#2")
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 6, batch_first=True), 2)
    own = layers_of(encoder, torch.zeros(2, 3, 4))
    assert (own["attention"], own["neurons"]) == ("layers.1.self_attn", "layers.1.linear2:input")
    with pytest.raises(th.CaptureError, match="No attention"):
        th.transformer_parts(UNet())


def test_layers_with_an_operation_between_them_are_drawn_as_a_chain():
    class Chain(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList(nn.Linear(3, 3) for _ in range(3))

        def forward(self, x):
            for layer in self.layers:
                x = layer(x).relu()
            return x

    assert th.model_graph(Chain()).drawing.edges == list(pairwise(range(8)))


def test_a_made_up_row_that_does_not_fit_asks_for_an_input():
    with pytest.raises(th.TorchhooksError, match="give `x`"):
        th.model_graph(nn.Sequential(nn.Conv1d(2, 2, 1), nn.Linear(5, 1)))
