from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import torchhooks as th
from torchhooks.analyses.gradients import rules
from toys import Net, in_place_model, linear, rows, same


def total(output, target):
    return (output[0] if isinstance(output, tuple) else output).sum()


def reference(model, x, y, loss):
    names = [name for name, parameter in model.named_parameters() if parameter.requires_grad]
    parameters = [model.get_parameter(name) for name in names]
    found = [
        torch.autograd.grad(
            loss(model.eval()(x[i : i + 1]), y[i : i + 1]), parameters, materialize_grads=True
        )
        for i in range(len(x))
    ]
    return dict(zip(names, map(torch.stack, zip(*found, strict=True)), strict=True))


@pytest.mark.parametrize("method", ["auto", "layers", "vmap", "loop"])
def test_in_place_by_hand(method):
    found = th.per_sample_grads(in_place_model(), rows(3, -1), None, total, method=method)
    same(found["0.weight"].flatten(1), [[3, 0], [0, -1]])


def test_a_weight_that_is_also_used_elsewhere():
    model = Net(lambda m, x: m.f(x) + F.linear(x, m.f.weight), f=linear([[1]]))
    same(th.per_sample_grads(model, rows(1, 2), None, total)["f.weight"].flatten(), [2, 4])
    with pytest.raises(th.TorchhooksError, match=r"'f\.weight'.*outside its layer"):
        th.per_sample_grads(model, rows(1, 2), None, total, method="layers")


def test_a_row_that_alone_takes_another_branch():
    model = Net(lambda m, x: m.f(x) if x.sum() > 0 else -m.f(x), f=linear([[1]]))
    same(th.per_sample_grads(model, rows(-1, 2), None, total)["f.weight"].flatten(), [1, 2])


def test_gru_by_hand():
    gru = nn.GRU(1, 1, bias=False, batch_first=True)
    for parameter in gru.parameters():
        nn.init.zeros_(parameter)
    found = th.per_sample_grads(gru, rows(2, 4)[..., None], None, total, "weight_ih_l0")
    same(found["weight_ih_l0"].flatten(1), [[0, 0, 1], [0, 0, 2]])
    with pytest.raises(th.TorchhooksError, match="no rule for GRU"):
        th.per_sample_norms(gru, rows(2, 4)[..., None], None, total, method="layers")


def over_channels(layer, *shape):
    """Runs a layer on [row, 4 channels, *shape] and brings the result back to [row, 4, 4]."""

    def run(m, x):
        output = m.layer(x.transpose(1, 2).reshape(len(x), 4, *shape)).flatten(2)
        return F.adaptive_avg_pool1d(output, 4).transpose(1, 2)

    return Net(run, layer=layer)


# Each maps [row, 4, 4] to [row, 4, 4].
BLOCKS = [
    lambda: nn.Sequential(nn.Linear(4, 4), nn.ReLU(inplace=True)),
    lambda: over_channels(nn.Conv1d(4, 4, 2, padding="same", dilation=3), 4),
    lambda: over_channels(nn.Conv1d(4, 4, 2, padding="same", padding_mode="circular"), 4),
    lambda: over_channels(
        nn.Conv2d(4, 4, (2, 3), 2, (0, 1), groups=2, padding_mode="reflect"), 2, 2
    ),
    lambda: over_channels(nn.Conv3d(4, 4, 2, padding=1, groups=4, bias=False), 1, 2, 2),
    lambda: over_channels(nn.ConvTranspose1d(4, 4, 2, 2), 4),
    lambda: nn.LayerNorm(4),
    lambda: nn.BatchNorm1d(4),
    lambda: nn.BatchNorm1d(4, track_running_stats=False),
    lambda: nn.GroupNorm(2, 4),
    lambda: nn.TransformerEncoderLayer(4, 2, 6, batch_first=True),
    lambda: Net(lambda m, x: m.f(x)[0], f=nn.GRU(4, 4, batch_first=True)),
    lambda: Net(lambda m, x: m.f(x)[0], f=nn.LSTM(4, 4, batch_first=True)),
    lambda: Net(lambda m, x: m.f(m.f(x).tanh()).add_(x), f=nn.Linear(4, 4)),
    lambda: Net(lambda m, x: m.f(x.transpose(0, 1)).transpose(0, 1), f=nn.Linear(4, 4)),
    lambda: Net(lambda m, x: m.f(x.flatten(0, 1)).view_as(x), f=nn.Linear(4, 4)),
    lambda: Net(lambda m, x: m.f(x) @ m.f.weight, f=nn.Linear(4, 4)),
    lambda: Net(lambda m, x: m.f(x) if x.sum() > 0 else x * 2, f=nn.Linear(4, 4)),
    lambda: Net(lambda m, x: x + m.f(torch.eye(4, dtype=x.dtype)), f=nn.Linear(4, 4)),
    lambda: Net(lambda m, x: x + 1e-3 * x.mean(0)),
    lambda: nn.Linear(4, 4).requires_grad_(False),
    lambda: nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)),
]


@pytest.mark.filterwarnings("ignore:.*affect each other")
@settings(max_examples=80)
@given(
    st.lists(st.sampled_from(BLOCKS), max_size=3),
    st.booleans(),
    st.sampled_from([1, 2, 4, 9]),
    st.sampled_from(["cross_entropy", F.cross_entropy]),
    st.integers(0, 99),
)
def test_random_architectures_equal_one_backward_per_row(blocks, embeds, batch_size, loss, seed):
    torch.manual_seed(seed)
    stem = nn.Embedding(5, 4, padding_idx=0) if embeds else nn.Linear(3, 4)
    model = nn.Sequential(
        stem, *(block() for block in blocks), nn.Flatten(), nn.Linear(16, 3)
    ).double()
    x = torch.randint(5, (9, 4)) if embeds else torch.randn(9, 4, 3).double()
    y = torch.randint(3, (9,))
    found = th.per_sample_grads(model, x, y, loss, batch_size=batch_size)
    norms = th.per_sample_norms(model, x, y, loss, batch_size=batch_size)
    expected = reference(model, x, y, F.cross_entropy)
    torch.testing.assert_close(found, expected)
    same(norms, torch.stack([g.flatten(1).norm(dim=1) for g in expected.values()], 1))
    assert norms.params == list(expected)


@pytest.mark.parametrize("block", BLOCKS[:5] + BLOCKS[13:14])
def test_the_fast_path_itself_is_right(block):
    model, x, y = block().double(), torch.randn(5, 4, 4).double(), torch.randn(5, 4, 4).double()
    found = th.per_sample_grads(model, x, y, "mse", method="layers")
    torch.testing.assert_close(found, reference(model, x, y, F.mse_loss))


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_convolutions_of_one_channel(rank):
    layer = getattr(nn, f"Conv{rank}d")(1, 2, 2, stride=2, padding=1, dilation=2)
    x = torch.randn(3, 1, *[5] * rank)
    found = th.per_sample_grads(layer, x, x[:, 0], total, method="layers")
    torch.testing.assert_close(found, reference(layer, x, x, total))


def test_edits_count_and_observers_are_left_alone():
    model = nn.Sequential(linear([[1]]))
    with th.hook_edit(model, "0", lambda value: value * 3), th.Recorder(model) as recorder:
        same(th.per_sample_grads(model, rows(1, 2), None, total)["0.weight"].flatten(), [3, 6])
        assert (recorder.samples, recorder.paused) == ({"0": 0}, False)


def test_users_can_add_a_rule(monkeypatch):
    monkeypatch.setitem(rules.RULES, nn.PReLU, None)
    th.register_per_sample_rule(nn.PReLU, lambda layer, x, g: {"weight": x.clamp(max=0) * g})
    same(
        th.per_sample_grads(nn.PReLU(), rows(-3, 2), None, total, method="layers")["weight"],
        rows(-3, 0),
    )


def test_a_large_result_is_refused_beforehand_but_its_norms_are_not():
    layer, x = nn.Linear(3000, 3000, bias=False), torch.ones(1, 3000).expand(10**6, -1)
    with pytest.raises(MemoryError, match=r"36\.0 TB"):
        th.per_sample_grads(layer, x, None, total)
    norms = th.per_sample_norms(layer, x[:1000], None, total, batch_size=1000)  # 36 GB if built
    same(norms, [[3000]] * 1000, rtol=1e-4, atol=0)


@pytest.mark.parametrize("window_elements", [1, 1200, 10**6])
@given(
    st.integers(1, 3),
    st.integers(1, 3),
    st.tuples(st.integers(1, 3), st.integers(1, 2), st.integers(0, 2), st.integers(1, 2)),
)
def test_convolutions_by_windows_and_by_groups(window_elements, rank, channels, geometry):
    layer = getattr(nn, f"Conv{rank}d")(channels, 2, *geometry).double()
    x = torch.randn(5, channels, *[5, 6, 7][:rank]).double()
    y = torch.randn_like(layer(x))
    with mock.patch.object(rules, "_WINDOW_ELEMENTS", window_elements):
        found = th.per_sample_grads(layer, x, y, "mse", method="layers")
    torch.testing.assert_close(found, reference(layer, x, y, F.mse_loss))
    assert found["weight"].is_contiguous()


@pytest.mark.parametrize("steps", [1, 3, 200_000])  # the last would need 320 GB a row as GG'
def test_norms_of_sequences_of_any_length(steps):
    layer, x = nn.Linear(4, 3).double(), torch.randn(2, steps, 4).double()
    expected = reference(layer, x, x, total).values()
    found = th.per_sample_norms(layer, x, None, total, method="layers")
    same(found, torch.stack([g.flatten(1).norm(dim=1) for g in expected], 1))


def test_a_reused_layers_rule_runs_once_for_each_call(monkeypatch):
    spy = mock.Mock(wraps=rules.RULES[nn.Linear])
    monkeypatch.setitem(rules.RULES, nn.Linear, spy)
    model, x = Net(lambda m, x: m.f(m.f(m.f(x))), f=nn.Linear(2, 2)), torch.randn(3, 2)
    found = th.per_sample_grads(model, x, None, total, method="layers")
    torch.testing.assert_close(found, reference(model, x, x, total))
    assert spy.call_count == 3


def test_a_model_in_mixed_precision():
    def run(m, x):
        with torch.autocast("cpu", torch.bfloat16):
            return m.f(x).float()

    model, x = Net(run, f=nn.Conv2d(2, 2, 2)), torch.randn(3, 2, 3, 3)
    found = th.per_sample_grads(model, x, None, total)
    torch.testing.assert_close(found, reference(model, x, x, total), atol=0.05, rtol=0.02)


def dice(output, target):
    chances = output.sigmoid()
    return 1 - 2 * (chances * target).sum() / (chances.sum() + target.sum())


@pytest.mark.parametrize("batch_size", [1, 4, 5])
@pytest.mark.parametrize("loss", [dice, nn.MSELoss(), "mse"])
@pytest.mark.parametrize("norm", [nn.Identity, nn.BatchNorm2d])
def test_a_model_that_squeezes_a_batch_of_one_row(batch_size, loss, norm):
    model = Net(lambda m, x: m.f(m.norm(x)).squeeze(), f=nn.Conv2d(3, 1, 1), norm=norm(3))
    x, y = torch.randn(5, 3, 4, 4), torch.rand(5, 4, 4)
    found = th.per_sample_grads(model, x, y, loss, batch_size=batch_size)
    torch.testing.assert_close(found, reference(model, x, y, dice if loss is dice else F.mse_loss))


@pytest.mark.parametrize("norm", [nn.Identity(), nn.LayerNorm(4)])
def test_a_classifier_that_squeezes(norm):
    model = Net(lambda m, x: m.f(x).squeeze(), f=nn.Sequential(norm, nn.Linear(4, 3)))
    x, y = torch.randn(7, 4), torch.randint(3, (7,))
    found = th.per_sample_grads(model, x, y, "cross_entropy", batch_size=3)
    expected = reference(model, x, y, lambda scores, label: F.cross_entropy(scores[None], label))
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("batch_size", [1, 3])
def test_a_faulty_rule_is_named(monkeypatch, batch_size):
    model, x = nn.Sequential(nn.Linear(2, 2), nn.PReLU()), torch.randn(3, 2) * 9
    run = partial(th.per_sample_grads, model, x, None, total, batch_size=batch_size)
    monkeypatch.setitem(rules.RULES, nn.PReLU, lambda layer, x, g: {"weight": g.sum(1)})
    with pytest.warns(th.TorchhooksWarning, match="rule for PReLU disagrees"):
        torch.testing.assert_close(run(), reference(model, x, x, total))
    with pytest.raises(th.TorchhooksError, match=r"'1\.weight': the rule for PReLU"):
        run(method="layers")
    for parts in ({"w": x}, {"weight": x}, None):
        th.register_per_sample_rule(nn.PReLU, lambda *_, parts=parts: parts)
        with pytest.raises(th.TorchhooksError, match=f"'weight' of shape {batch_size}x1"):
            run()


@pytest.mark.parametrize("method", ["layers", "vmap", "loop"])
def test_fastais_images_and_categories(method):
    from fastai.torch_core import TensorCategory, TensorImage

    model = nn.Sequential(nn.Conv2d(1, 2, 2), nn.Flatten())
    x, y = torch.randn(3, 1, 2, 2), torch.tensor([0, 1, 1])
    found = th.per_sample_grads(
        model, TensorImage(x), TensorCategory(y), "cross_entropy", method=method
    )
    for name, expected in reference(model, x, y, F.cross_entropy).items():
        same(found[name], expected)


@given(
    st.sampled_from([1, 8, 19]),
    st.tuples(st.integers(2, 3), st.integers(1, 3), st.integers(0, 1), st.integers(1, 2)),
    st.booleans(),
)
def test_max_pooling_breaks_ties_as_torch_does(channels, geometry, ceil_mode):
    pool = nn.MaxPool2d(*geometry, ceil_mode=ceil_mode)
    model = nn.Sequential(nn.Conv2d(2, channels, 1), pool, nn.ReLU(inplace=True))
    nn.init.ones_(model[0].weight)  # equal maxima then come from unequal pixels
    x = torch.randint(2, (3, 2, 7, 6)).float()
    y = torch.randn_like(model(x))
    found = th.per_sample_grads(model, x, y, "mse", method="layers")
    torch.testing.assert_close(found, reference(model, x, y, F.mse_loss))
