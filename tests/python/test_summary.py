import logging

import pytest
import torch
import torch.nn.functional as F
import torchvision
import transformers
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import torchhooks as th
from toys import FIXTURES, Net, tiny_learner


def tied():
    model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5, bias=False))
    model[1].weight = model[0].weight
    return model


def scaled():
    return Net(lambda m, x: m.f(x) * m.scale, f=nn.Linear(2, 3), scale=nn.Parameter(torch.ones(3)))


def half_frozen():
    layer = nn.Linear(3, 2)
    layer.weight.requires_grad = False
    return layer


@pytest.mark.parametrize(
    ("build", "params", "trainable"),
    [
        (tied, 15, 15),
        (lambda: nn.LSTM(2, 3), 84, 84),
        (scaled, 12, 12),
        (half_frozen, 8, 2),
        (lambda: nn.Linear(60000, 50000, bias=False, device="meta"), 3 * 10**9, 3 * 10**9),
        (lambda: nn.utils.parametrizations.weight_norm(nn.Linear(2, 3)), 12, 12),
        (lambda: nn.utils.weight_norm(nn.Linear(2, 3)), 12, 12),
    ],
)
def test_parameter_counts(build, params, trainable):
    model = build()
    totals = th.layer_info(model).totals
    assert (totals["params"], totals["trainable_params"]) == (params, trainable)
    assert (th.count_params(model), th.count_params(model, True)) == (params, trainable)
    assert th.total_params(model) == (params, True)


@pytest.mark.parametrize(
    ("layer", "size", "shape"),
    [
        (nn.Linear(3, 2), None, (1, 2)),
        (nn.Linear(3, 2), (5,), (1, 5, 2)),
        (nn.Embedding(9, 4), None, (1, 64, 4)),
        (nn.Conv1d(2, 3, 1), None, (1, 3, 64)),
        (nn.Conv2d(4, 8, 3, groups=4), (10, 12), (1, 8, 8, 10)),
        (nn.Conv3d(1, 2, 1), 5, (1, 2, 5, 5, 5)),
        (nn.GRU(3, 4), 7, (7, 1, 4)),
        (nn.LSTM(3, 4, batch_first=True), 7, (1, 7, 4)),
    ],
)
def test_dummy_input_fits_the_first_layer(layer, size, shape):
    model = nn.Sequential(layer)
    assert (th.model_sizes(model) if size is None else th.model_sizes(model, size)) == [shape]


def test_the_layer_defined_first_need_not_run_first():
    model = Net(lambda m, x: m.head(m.stem(x)), head=nn.Linear(5, 2), stem=nn.Linear(3, 5))
    assert th.model_sizes(model).as_dict() == {"stem": (1, 5), "head": (1, 2)}


def test_number_of_features_grows_the_input_if_need_be():
    assert th.num_features_model(nn.Conv2d(1, 7, 100)) == 7
    assert th.num_features_model(nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 6))) == 6


def attend(m, x):
    return m.attention(x, x, x, need_weights=False)


def needs_data(layer):
    return Net(lambda m, *x: m.layer(*x) if x[0].sum().item() < 1e9 else None, layer=layer)


MACS = [
    (nn.Linear(2, 3, bias=False), [(1, 5, 2)], 30),
    (
        Net(attend, attention=nn.MultiheadAttention(4, 1, bias=False, batch_first=True)),
        [(1, 3, 4)],
        264,
    ),
    (nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), [(1, 3, 4)], 264 + 2 * 3 * 4 * 8),
    (nn.LSTM(2, 3), [(5, 1, 2)], 5 * 4 * 3 * (2 + 3)),
    (nn.GRU(2, 3, bidirectional=True), [(5, 1, 2)], 2 * 5 * 3 * 3 * (2 + 3)),
    (nn.Bilinear(2, 3, 4), [(1, 2), (1, 3)], 4 * 2 * 3 + 4 * 3),
    (nn.ConvTranspose2d(4, 6, 2, 2, groups=2), [(1, 4, 3, 3)], 9 * 4 * 3 * 4),
    (Net(lambda m, a, b: a @ b), [(3, 4), (4,)], 12),
    (Net(lambda m, x: F.interpolate(x, scale_factor=2, mode="bilinear")), [(1, 1, 2, 2)], 0),
]


@pytest.mark.parametrize("wrap", [lambda layer: layer, needs_data])
@pytest.mark.parametrize(("layer", "shapes", "macs"), MACS)
def test_macs_by_hand_with_and_without_real_computation(layer, shapes, macs, wrap):
    assert th.count_macs(wrap(layer), *map(torch.randn, shapes)) == macs


@given(*(st.integers(1, 3) for _ in range(5)))
def test_convolution_costs(rank, groups, kernel, stride, width):
    layer = getattr(nn, f"Conv{rank}d")(groups * width, groups * 2, kernel, stride, groups=groups)
    outputs = groups * 2 * ((7 - kernel) // stride + 1) ** rank
    totals = th.layer_info(layer, input_size=(groups * width, *[7] * rank)).totals
    assert (totals["activations"], totals["macs"]) == (outputs, outputs * width * kernel**rank)


def test_rows_hold_their_own_share():
    def run(m, x):
        return m.f(m.f(x)) @ m.weight

    parts = {"unused": nn.Linear(1, 1), "weight": nn.Parameter(torch.ones(2, 5))}
    table = th.layer_info(Net(run, f=nn.Linear(2, 2), **parts), input_size=(2,))
    assert [(r.layer, r.call, r.depth, r.params, r.macs, r.output_bytes) for r in table] == [
        ("(model)", 1, 0, 10, 10, 20),
        ("f", 1, 1, 6, 4, 8),
        ("f", 2, 1, 0, 4, 8),
        ("unused", 0, 1, 2, 0, 0),
    ]
    assert table.to_depth(0).totals == table.totals


def test_overrides_and_the_debug_log(caplog):
    class Custom(nn.Linear):
        def macs(self, out, x):
            return (x @ x.T).numel() + 100

        def activations(self, out, x):
            return out.numel()

    plain = nn.Linear(3, 1)
    plain.activations = nn.ReLU()
    with caplog.at_level(logging.DEBUG, "torchhooks"):
        table = th.layer_info(nn.Sequential(Custom(2, 3), plain), input_size=2)
    assert [(row.macs, row.activations) for row in table if row.call] == [(0, 0), (101, 3), (3, 0)]
    assert "0: 3 activations, 101 MACs" in caplog.messages


def test_work_that_cannot_be_counted_is_named():
    model = torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(4, 2)))
    with pytest.warns(th.TorchhooksWarning, match="quantized.linear_dynamic in '0'"):
        th.count_macs(model, torch.randn(1, 4))


def test_no_real_computation_and_no_hook_fires():
    devices = []
    model = Net(lambda m, x: devices.append(x.device.type) or m.f(x), f=nn.LazyLinear(3))
    with th.Recorder(model) as recorder:
        assert th.layer_info(model, input_size=4).totals["params"] == 15
    assert (devices, recorder.samples) == (["meta"], {"f": 0})
    assert nn.parameter.is_lazy(model.f.weight)
    with pytest.warns(th.TorchhooksWarning, match="lazy"):
        assert th.count_params(model) == 0


def test_another_librarys_hook_gets_real_values():
    layer, seen = nn.Linear(2, 4), []
    layer.register_forward_hook(lambda m, i, o: seen.append(o.sum().item()) or o[:, :3])
    assert th.layer_info(layer)[0].output_shape == (1, 3)
    assert len(seen) == 1


def test_compiled_models_and_learners():
    compiled = torch.compile(nn.Sequential(nn.Linear(2, 3)), backend="eager")
    compiled(torch.ones(1, 2))
    assert [(row.layer, row.macs) for row in th.layer_info(compiled)] == [("(model)", 0), ("0", 6)]
    assert th.count_macs(tiny_learner()) == 3 * 5 + 5


def on_meta(name):
    with torch.device("meta") if not name.startswith("regnet") else torch.device("cpu"):
        extra = {"init_weights": False} if name in ("googlenet", "inception_v3") else {}
        return torchvision.models.get_model(name, **extra)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("resnet50", (25_557_032, 4_089_184_256, 11_113_984)),
        ("resnext50_32x4d", (25_028_904, 4_230_479_872, 14_400_512)),
    ],
)
def test_published_resnet_figures(name, expected):
    totals = th.layer_info(on_meta(name), input_size=(3, 224, 224)).totals
    assert (totals["params"], totals["macs"], totals["activations"]) == expected


PUBLISHED = """alexnet convnext_tiny convnext_small densenet121 densenet169 efficientnet_b0
efficientnet_b1 efficientnet_b3 efficientnet_v2_s googlenet inception_v3 maxvit_t mnasnet0_5
mnasnet1_0 mobilenet_v2 mobilenet_v3_large mobilenet_v3_small regnet_x_400mf regnet_y_800mf
resnet18 resnet34 resnet101 resnext101_32x8d shufflenet_v2_x1_0 squeezenet1_0 squeezenet1_1 swin_t
swin_v2_t vgg11 vgg16_bn vit_b_16 vit_b_32 wide_resnet50_2"""


@pytest.mark.parametrize("name", PUBLISHED.split())
def test_torchvisions_weight_metadata(name):
    weights = torchvision.models.get_model_weights(name).DEFAULT
    side = weights.transforms().crop_size[0]
    table = th.layer_info(on_meta(name), input_size=(3, side, side))
    # GoogLeNet is published without its auxiliary heads, which run only in training.
    rows = [row for row in table if row.call or name != "googlenet"]
    assert sum(row.params for row in rows) == weights.meta["num_params"]
    assert round(table.totals["macs"] / 1e9, 3) == weights.meta["_ops"]


@pytest.mark.parametrize("name", ["gpt2", "bert"])
def test_transformers_by_formula(name):
    width, blocks, length = 768, 12, 20
    per_block = 12 * length * width**2 + 2 * length**2 * width
    with torch.device("meta"):
        if name == "gpt2":
            model = transformers.GPT2LMHeadModel(transformers.GPT2Config())
            params, head = 124_439_808, length * width * 50257
        else:
            model = transformers.BertModel(transformers.BertConfig())
            params, head = 109_482_240, width**2
    ids = torch.ones(1, length, dtype=torch.long)
    totals = th.layer_info(model, input_ids=ids, attention_mask=ids).totals
    assert (totals["params"], totals["macs"]) == (params, blocks * per_block + head)


@pytest.mark.parametrize("name", ["timm/resnet18.a1_in1k", "distilbert/distilgpt2"])
def test_meta_models_match_loaded_ones(name):
    empty = th.load_model(name, device="meta")
    assert all(parameter.is_meta for parameter in empty.parameters())
    assert th.layer_info(empty) == th.layer_info(th.load_model(name))


@pytest.mark.parametrize("width", [100, 50])
def test_the_printed_table(resnet, width, monkeypatch):
    monkeypatch.setenv("COLUMNS", str(width))
    printed = repr(th.layer_info(resnet, input_size=(3, 224, 224), depth=2))
    assert printed.splitlines() == (FIXTURES / f"resnet18-{width}.txt").read_text().splitlines()


def test_every_tensor_of_a_nested_output_is_shown():
    table = th.layer_info(
        Net(lambda m, x: (x[:, :1], {"more": [x[:, :3], x, x, x]})), torch.ones(2, 4)
    )
    assert (table[0].output_shape, table[0].other_shapes[0]) == ((2, 1), (2, 3))
    assert "2x1, 2x3, 3 of 2x4" in repr(table)


@pytest.mark.filterwarnings("ignore:The MACs leave out")
@pytest.mark.parametrize("build", [lambda: nn.Linear(3, 2), lambda: nn.LSTM(3, 2, 2)])
def test_quantised_parameters_count(build):
    model = nn.Sequential(build())
    count = sum(parameter.numel() for parameter in model.parameters())
    quantised = torch.ao.quantization.quantize_dynamic(model)
    assert (th.total_params(quantised), th.has_params(quantised)) == ((count, False), True)
    assert th.layer_info(quantised, torch.ones(1, 3, 3)).totals["params"] == count
