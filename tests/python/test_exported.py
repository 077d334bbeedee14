"""Programs from `torch.export`, against the modules that they were made from."""

import copy

import pytest
import torch
import torchvision
from torch import nn
from torch.export import Dim
from torch.testing import assert_close as same

import torchhooks as th
from tiny import tiny
from toys import Net as Toy


@pytest.fixture
def exported(tmp_path):
    def export(model, *args, free=None, **kwargs):
        program = torch.export.export(model, args, kwargs, dynamic_shapes=free, strict=False)
        torch.export.save(program, tmp_path / "model.pt2")
        return th.load_model(tmp_path / "model.pt2", trust=True)

    return export


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(4, 4, 3, padding="same"), nn.BatchNorm2d(4)
        self.relu, self.mix = nn.ReLU(inplace=True), nn.Conv2d(4, 4, 1, groups=2, bias=False)
        self.norm.running_mean.normal_()

    def forward(self, x):
        out = self.mix(self.relu(self.norm(self.conv(x))))
        out += x
        return self.relu(out)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.blocks = nn.Conv2d(3, 4, 3, 2), nn.ModuleList([Block(), Block()])
        self.drop, self.head, self.unused = nn.Dropout(), nn.Linear(36, 3), nn.Linear(2, 2)

    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = block(x)
        return self.head(self.drop(x.view(x.size(0), -1)))


@pytest.fixture(params=["one row", "two rows", "free rows"])
def pair(request, exported):
    model, rows = Net().eval(), 1 if request.param == "one row" else 2
    free = ({0: Dim("rows")},) if request.param == "free rows" else None
    return exported(model, torch.randn(rows, 3, 8, 8), free=free), model, torch.randn(5, 3, 8, 8)


def test_every_layer_gives_what_the_original_gave(pair):
    program, model, x = pair
    assert set(th.find_layers(program)) == set(th.find_layers(model))
    layers = ["stem", "blocks.**", "blocks.0:add", "drop", "head", "head:input"]
    found, expected = (th.extract_activations(m, x, layers, batch_size=3) for m in pair[:2])
    assert list(found) == list(expected)
    same(found, expected)
    assert th.axes(found) == th.axes(expected)
    with th.hook_outputs(program, layers="blocks.1.relu") as hooks:
        same(program(x), model(x))
    same(th.activations(hooks)["blocks.1.relu#2"], expected["blocks.1.relu#2"])


def test_the_analyses_agree_with_the_original(pair):
    program, model, x = pair
    for analysis in (
        lambda m: th.attribution(m, x, 1, "gradient_x_input"),
        lambda m: th.attribution(m, x, 1, "occlusion", window=4),
        lambda m: th.grad_cam(m, x, "blocks.1"),
        lambda m: th.layer_gradients(m, x, "blocks.0.norm", 2),
        lambda m: th.per_sample_grads(m, x, torch.ones(5), "cross_entropy", "blocks.0"),
        lambda m: [cell["score"] for cell in th.patch_sweep(m, x, 1, "blocks.*", ablate="zero")],
    ):
        same(analysis(program), analysis(model))
    columns = "layer", "call", "type", "output_shape", "params", "macs", "activations"
    ours, theirs = (
        [[getattr(r, c) for c in columns] for r in th.layer_info(m, x)] for m in pair[:2]
    )
    assert ours[:-1] == theirs[:-1]
    assert th.layer_info(program).totals == th.layer_info(model, x[:1]).totals


def test_an_edit_of_an_input_stays_inside_its_layer(pair):
    program, model, x = pair
    for layer in ("blocks.0.conv:input", "blocks.0:input", "blocks.1.relu#1"):
        with th.hook_ablate(program, layer, [0], "channel"), th.hook_ablate(model, layer, [0], 1):
            same(th.run_model(program, x), th.run_model(model, x))


def test_copies_have_their_own_weights_and_precision(pair):
    program, model, x = pair
    other = copy.deepcopy(program).double()
    other.get_parameter("blocks.0.norm.weight").data.zero_()
    same(program(x), model(x))
    model.blocks[0].norm.weight.data.zero_()
    same(th.run_model(other, x), model.double()(x.double()))


def test_it_needs_trust(exported, tmp_path):
    exported(nn.Linear(2, 2), torch.ones(2, 2))
    with pytest.raises(th.ModelError, match=r"exported program.*set `trust`"):
        th.load_model(tmp_path / "model.pt2")


def test_an_export_in_training_mode_is_switched_with_a_warning(exported):
    model, x = Net(), torch.randn(3, 3, 8, 8)
    with pytest.warns(th.TorchhooksWarning, match="exported in training mode"):
        program = exported(model, x)
    same(th.run_model(program, x, 2), model.eval()(x))


def test_sizes_that_were_fixed_are_refused(exported):
    class Centring(nn.Linear):
        def forward(self, x):
            return super().forward(x - x.sum(0) / len(x))

    model, x = Centring(2, 2), torch.randn(6, 2)
    program = exported(model, x[:3])
    same(th.run_model(program, x[:3]), model(x[:3]))
    with pytest.raises(th.ShapeError, match=r"size of 3 in dimension 0.*on 3 rows at a time"):
        th.run_model(program, x)
    with pytest.raises(th.ShapeError, match="size of 8 in dimension 2 of 'x', but got 16"):
        th.run_model(exported(Net().eval(), torch.ones(1, 3, 8, 8)), torch.ones(1, 3, 16, 4))


def test_options_nested_outputs_frozen_parts_and_recurrence(exported):
    class Reader(nn.Module):
        def __init__(self):
            super().__init__()
            self.words, self.frozen = (
                nn.Embedding(9, 3, 0),
                nn.Sequential(nn.Linear(3, 3), nn.Tanh()),
            )
            self.lstm, self.offset = nn.LSTM(3, 2, batch_first=True), torch.tensor([1.0, 2.0])

        def forward(self, ids, scale=1):
            vectors = self.words(ids)
            with torch.no_grad():
                context = self.frozen(vectors)
            _, (state, _) = self.lstm(vectors + context)
            return {"logits": state[0] * scale + self.offset}

    model, ids = Reader().eval(), torch.randint(9, (4, 5))
    program = exported(model, ids[:2], scale=3)
    same(th.run_model(program, ids.double().numpy(), 3), model(ids, 3))
    inputs = {"ids": ids, "scale": 3}
    for analysis in (
        lambda m: th.extract_activations(m, inputs, ["frozen.0", "frozen", "lstm"]),
        lambda m: th.layer_gradients(m, inputs, "words", 1),
        lambda m: th.attribution(m, inputs, 1, "gradient_x_input"),
    ):
        same(analysis(program), analysis(model))
    with pytest.raises(th.ShapeError, match="exported with scale = 3"):
        program(ids, scale=2)
    with pytest.raises(th.ModelError, match="only as a part of the whole"):
        program.lstm(torch.ones(2, 5, 3))


def test_a_vision_transformer_keeps_its_attention(exported):
    model = torchvision.models.VisionTransformer(16, 8, 2, 2, 8, 16, num_classes=3).eval()
    nn.init.normal_(model.heads.head.weight)
    x = torch.randn(3, 3, 16, 16)
    program = exported(model, x, free=({0: Dim("rows", max=64)},))
    for analysis in (
        lambda m: th.extract_activations(m, x, "encoder.layers.*", "patch_mean", 2),
        lambda m: th.attention_maps(m, x),
    ):
        same(analysis(program), analysis(model))


def test_a_language_model_takes_padded_rows_by_name(exported):
    class Logits(nn.Module):
        def __init__(self):
            super().__init__()
            self.bert = tiny("bert", "AutoModelForMaskedLM")

        def forward(self, input_ids, attention_mask):
            return self.bert(input_ids, attention_mask).logits

    model, ids = Logits().eval(), torch.randint(5, 40, (3, 6))
    x = {
        "input_ids": ids,
        "attention_mask": (torch.arange(6) < torch.tensor([[6], [3], [4]])).long(),
    }
    sizes = {0: Dim.AUTO, 1: Dim.AUTO}
    program = exported(model, free=dict.fromkeys(x, sizes), **x)
    assert th.count_params(program) == th.count_params(model)
    layers = "bert.bert.encoder.layer.*"
    found, expected = (th.extract_activations(m, x, layers, "token_mean") for m in (program, model))
    same(found, expected)


class Residual(nn.Module):
    def __init__(self, first):
        super().__init__()
        self.first, self.linear = first, nn.Linear(4, 4)

    def forward(self, x):
        x = x.tanh()
        return x + self.linear(self.first(x))


def test_a_step_that_does_nothing_is_not_taken_for_a_layers_result(exported):
    norm = Toy(lambda layer, x: layer.norm(x.to(torch.float32)), norm=nn.LayerNorm(4))
    model, x = Residual(norm).eval(), torch.randn(3, 4)
    program = exported(model, x)
    same(th.extract_activations(program, x, "first")["first"], norm(x.tanh()))
    with th.hook_ablate(program, "first"):
        same(th.run_model(program, x), x.tanh() + model.linear.bias)
    program = exported(Residual(nn.Flatten()).eval(), x)
    th.layer_gradients(program, x, "first")
    with (
        th.hook_ablate(program, "first"),
        pytest.warns(th.TorchhooksWarning, match="all that read"),
    ):
        th.run_model(program, x)


def test_an_order_of_results_that_is_not_recorded_is_mentioned(exported):
    def gated(layer, x):
        gate = layer.gate(x).sigmoid()
        return x * gate, gate

    cell, x = Toy(gated, gate=nn.Linear(4, 4)), torch.randn(3, 4)
    with pytest.warns(th.TorchhooksWarning, match="order of the tensors that 'cell'"):
        program = exported(Toy(lambda net, x: torch.sub(*net.cell(x)), cell=cell), x)
    same(th.extract_activations(program, x, "cell")["cell"], cell(x)[0])


def test_a_program_that_scales_by_its_whole_batch_keeps_its_one_row(exported):
    model = Toy(lambda net, x: net.linear(x / x.abs().max().clamp(min=1)), linear=nn.Linear(4, 4))
    with pytest.raises(th.ShapeError, match="1 row at a time"):
        th.run_model(exported(model, torch.rand(1, 4)), torch.randn(3, 4))


def test_a_recurrent_layer_still_says_that_its_time_comes_first(exported):
    model, x = nn.Sequential(nn.Linear(3, 4), nn.GRU(4, 4)), torch.randn(6, 5, 3)
    program = exported(model, x)
    with pytest.raises(th.TorchhooksError, match=r"as_rows|not the batch"):
        th.extract_activations(program, x, "1")
    same(th.extract_activations(program, th.as_rows(x), "1")["1"], model(x)[0].transpose(0, 1))
