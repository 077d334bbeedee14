import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils.rnn import pack_sequence

import torchhooks as th
from toys import Net, in_place_model, linear, rows, same


def feed(recorder, model, *batches):
    with recorder:
        for batch in batches:
            output = model(batch)
            if recorder.what.startswith("grad"):
                output.sum().backward()
    return recorder


def test_every_row_of_every_batch():
    layer = linear([[2]])
    attributes = set(vars(layer))
    kept, mean = th.Recorder(layer), th.Recorder(layer, reduction="mean")
    feed(kept, layer, rows(1, 2, 3), rows(4, 5))
    same(kept.data["(model)"], rows(2, 4, 6, 8, 10))
    same(mean.data["(model)"], [6])
    assert kept.samples == th.n_samples(mean) == {"(model)": 5}
    assert set(vars(layer)) == attributes


@pytest.mark.parametrize(
    ("what", "expected"),
    [
        ("input", [[3, -6], [-1, 2]]),
        ("output", [[3, 0], [0, 2]]),
        ("grad_input", [[1, 0], [0, 1]]),
        ("grad_output", [[1, 1], [1, 1]]),
    ],
)
def test_what_is_recorded_at_an_in_place_layer(what, expected):
    model = in_place_model()
    same(feed(th.Recorder(model, "1", what), model, rows(3), rows(-1)).data["1"], expected)


def test_gradients_of_several_passes_keep_their_order():
    layer = linear([[1]])
    with th.Recorder(layer, what="grad_output") as recorder:
        (layer(rows(0)) * 1 + layer(rows(0)) * 2).backward()
    same(recorder.data["(model)"], rows(1, 2))


def test_keyword_inputs_and_elements():
    layer = Net(lambda m, a, b: {"sum": a + b, "more": (None, a * b)})
    with (
        th.Recorder(layer, what="input", element="b") as given_b,
        th.Recorder(layer, element="more") as product,
    ):
        layer(a=rows(2), b=rows(3))
    same(given_b.data["(model)"], [[3]])
    same(product.data["(model)"], [[6]])
    with (
        th.Recorder(layer, element="less"),
        pytest.raises(th.TorchhooksError, match="'sum', 'more'"),
    ):
        layer(rows(2), rows(3))


def test_conditional_and_repeated_layers_are_filed_by_name():
    def run(m, x):
        return m.a(m.b(m.b(x))) if x[0] > 0 else m.b(x)

    model = Net(run, a=linear([[10]]), b=linear([[2]]))
    recorder = feed(th.Recorder(model), model, rows(1), rows(-1, -2))
    found = {name: value.flatten().tolist() for name, value in recorder.data.items()}
    assert list(found.items()) == [("b#1", [2, -2, -4]), ("b#2", [4]), ("a", [40])]


def test_filters_are_per_recorder():
    model = nn.Sequential(linear([[1]]).requires_grad_(False), linear([[1]]))
    recorders = [
        th.Recorder(model, condition=lambda module, given, output: given[0].sum() > 1),
        th.Recorder(model, condition=lambda: not model.training),
        th.Recorder(model, training_only=True),
        th.Recorder(model, trainable_only=True),
        th.Recorder(model),
    ]
    model(rows(1))
    recorders[-1].pause()
    model.eval()(rows(2, 3))
    assert [list(r.samples.values()) for r in recorders] == [[2, 2], [2, 2], [1, 1], [3, 0], [1, 1]]


def test_dropping_a_layer():
    model = in_place_model()
    with th.Recorder(model) as recorder:
        model(rows(1))
        recorder.drop("0")
        model(rows(1))
        assert [row.layer for row in th.list_hooks(model)] == ["1"]
    assert recorder.samples == {"1": 2}


@given(
    st.lists(st.tuples(st.integers(1, 5), st.integers(1, 3)), min_size=1, max_size=5),
    st.sampled_from(["sum", "mean", "var", "min", "max"]),
    st.sampled_from([0, 1e9]),
)
def test_reductions_match_numpy_on_ragged_batches(shapes, reduction, offset):
    batches = [torch.randn(*shape, 2, dtype=torch.float64) + offset for shape in shapes]
    longest = max(length for _, length in shapes)
    whole = np.concatenate(
        [
            np.pad(b, [(0, 0), (0, longest - b.shape[1]), (0, 0)], constant_values=np.nan)
            for b in batches
        ]
    )
    layer = nn.Identity()
    kept = th.Recorder(layer)
    reduced = feed(th.Recorder(layer, reduction=reduction), layer, *batches)
    expected = getattr(np, f"nan{reduction}")(
        whole, 0, **({"ddof": 1} if reduction == "var" else {})
    )
    np.testing.assert_allclose(
        reduced.data["(model)"], expected, 1e-5 if reduction == "var" else 1e-12, 1e-6
    )
    np.testing.assert_array_equal(kept.data["(model)"], whole)


def test_a_computed_nan_is_not_taken_for_padding():
    layer = nn.Identity()
    assert (
        feed(th.Recorder(layer, reduction="mean"), layer, rows(1, torch.nan))
        .data["(model)"]
        .isnan()
    )


def test_pools_by_layer_and_a_folding_function():
    model, x = nn.Sequential(nn.Tanh(), nn.Identity(), nn.Flatten()), torch.randn(3, 2, 4, 5)
    pool = {"*": "spatial_max", "1": "flatten"}
    data = feed(th.Recorder(model, pool=pool), model, x).data
    same(data["0"], x.tanh().flatten(2).max(2).values)
    same(data["1"], x.tanh().reshape(3, 40))
    same(data["2"], data["1"])
    folding = th.Recorder(model, "2", reduction=lambda total, batch: (total or 0) + len(batch))
    assert feed(folding, model, x, x).data == {"2": 6}


def test_sequence_first_layers_say_so():
    encoder, x = nn.TransformerEncoderLayer(4, 1, 8).eval(), torch.randn(5, 2, 4)
    recorder = feed(th.Recorder(encoder, ["linear1", "norm2"]), encoder, x)
    assert recorder.samples == {"linear1": 2, "norm2": 2}
    same(recorder.data["norm2"], encoder(x).transpose(0, 1))

    lstm = nn.LSTM(4, 3, num_layers=2, batch_first=True)
    state = feed(th.Recorder(lstm, element=(1, 0)), lstm, x).data["(model)"]
    same(state, lstm(x)[1][0].transpose(0, 1))


def test_packed_sequences_come_back_in_order_and_padded():
    gru, short, long = nn.GRU(1, 2), rows(1), rows(2, 3, 4)
    last = th.Recorder(gru, pool="last_token")
    whole = feed(th.Recorder(gru), gru, pack_sequence([short, long], enforce_sorted=False))
    last.remove()
    same(whole.data["(model)"][1], gru(long)[0])
    assert whole.data["(model)"][0, 1:].isnan().all()
    same(last.data["(model)"][0], gru(short)[0][-1])


def test_a_layer_whose_first_dimension_is_not_the_batch():
    model, x = Net(lambda m, x: m.f(x.transpose(0, 1)), f=nn.Identity()), torch.randn(2, 5, 3)
    with pytest.raises(th.TorchhooksError, match=r"'f' gave shape 5x2x3.*`batch_dim`"):
        feed(th.Recorder(model), model, x)
    same(feed(th.Recorder(model, batch_dim={"f": 1}), model, x).data["f"], x)


def test_at_max_bytes_it_stops_and_keeps_whole_batches():
    model = in_place_model()
    with pytest.warns(th.TorchhooksWarning, match="max_bytes") as caught:
        recorder = feed(th.Recorder(model, max_bytes=56), model, *[rows(1, 2)] * 3)
    assert (recorder.samples, recorder.full, len(caught)) == ({"0": 2, "1": 2}, True, 1)


def test_padding_masks_are_honoured_or_pointed_out():
    x, real = rows(1, 3, 9).reshape(1, 3, 1), torch.tensor([[True, True, False]])
    model = Net(lambda m, x, **masks: m.f(x), f=nn.Identity())
    with th.Recorder(model, pool="token_mean") as recorder:
        model(x, attention_mask=real)
        model(x, src_key_padding_mask=~real)
        model(x[:, :1], attention_mask=real)
        with pytest.warns(th.TorchhooksWarning, match="`mask` marks"):
            model(x, mask=real)
    same(recorder.data["f"], rows(2, 2, 1, 13 / 3))


@pytest.mark.parametrize(
    ("order", "right", "wrong"),
    [((0, 1, 2, 3), "spatial_mean", "token_mean"), ((0, 2, 3, 1), "token_mean", "spatial_mean")],
)
def test_a_pool_that_averages_the_channels_away_is_mentioned(order, right, wrong):
    conv, x = nn.Conv2d(3, 16, 2, 2), torch.randn(2, 3, 8, 12)
    model = nn.Sequential(conv, Net(lambda m, maps: maps.permute(order)))
    same(th.extract_activations(model, x, "1", right)["1"], conv(x).mean((2, 3)))
    with pytest.warns(th.TorchhooksWarning, match=f"channels seem to be.*use '{right}'"):
        th.extract_activations(model, x, "1", wrong)
