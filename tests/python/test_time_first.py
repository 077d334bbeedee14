"""Models that take [time, row, feature], with and without `as_rows`."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close as same

import torchhooks as th
from toys import Net


class Recurrent(nn.Module):
    def __init__(self, every_step=False, batch_first=False):
        super().__init__()
        self.embed, self.head = nn.Linear(3, 4), nn.Linear(5, 2)
        self.core = nn.LSTM(4, 5, batch_first=batch_first)
        self.every_step = every_step

    def forward(self, x):
        states = self.core(self.embed(x))[0]
        last = states[:, -1] if self.core.batch_first else states[-1]
        return self.head(states if self.every_step else last)


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Linear(3, 4), nn.Linear(4, 2)
        self.core = nn.TransformerEncoderLayer(4, 2, 8, dropout=0)

    def forward(self, x, src_key_padding_mask=None):
        return self.head(self.core(self.embed(x), None, src_key_padding_mask)[0])


class ByHand(nn.Module):
    """A continuous-time network, in which no layer's type tells where the rows are."""

    def __init__(self, noise=0.0):
        super().__init__()
        self.embed, self.core, self.head = nn.Linear(3, 4), nn.Linear(4, 4), nn.Linear(4, 2)
        self.noise = noise

    def forward(self, x):
        state, states = x.new_zeros(x.shape[1], 4), []
        for step in self.embed(x):
            state = 0.8 * state + 0.2 * (step + self.core(state)).tanh()
            states.append(state + self.noise * torch.randn_like(state) if self.noise else state)
        return self.head(torch.stack(states)).mean(0)


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.core, self.head = nn.Embedding(9, 4), nn.GRU(4, 5), nn.Linear(5, 2)

    def forward(self, words):
        return self.head(self.core(self.embed(words))[0])


KINDS = pytest.mark.parametrize("kind", [Recurrent, Attending, ByHand])


def test_extraction_gives_the_rows_and_not_the_steps():
    lstm, x = nn.LSTM(3, 5), torch.randn(64, 32, 3)
    with pytest.raises(th.InputError, match=r"as_rows\(x, dim = 1\)"):
        th.extract_activations(lstm, x)
    found = th.extract_activations(lstm, th.as_rows(x), batch_size=5)
    same(found["(model)"], lstm(x)[0].movedim(1, 0))
    assert th.axes(found) == {"(model)": ("row", "token", "feature")}
    same(th.run_model(lstm, th.as_rows(x), 5), lstm(x))


@KINDS
@given(steps=st.integers(1, 4), rows=st.integers(1, 4), batch_size=st.integers(1, 4))
def test_any_number_of_steps_and_rows_gives_the_models_values(kind, steps, rows, batch_size):
    model, x = kind().eval(), torch.randn(steps, rows, 3)
    found = th.extract_activations(model, th.as_rows(x), ["embed", "head"], batch_size=batch_size)
    same(found["embed"], model.embed(x).movedim(1, 0))
    same(th.run_model(model, th.as_rows(x.numpy()), batch_size), model(x))


@KINDS
@pytest.mark.parametrize(
    "analysis",
    [
        lambda model, x: th.run_model(model, x, 4),
        lambda model, x: th.extract_activations(model, x, "embed", batch_size=4),
        lambda model, x: th.layer_gradients(model, x, "embed", 1, 4),
        lambda model, x: th.attribution(model, x, 1),
        lambda model, x: th.patch_sweep(model, x, 1, "embed", ablate="zero"),
        lambda model, x: th.per_sample_norms(model, x, torch.zeros(6), "cross_entropy"),
        lambda model, x: th.run_batches(th.Runner(model), x, shuffle=True),
    ],
)
def test_without_as_rows_time_is_never_taken_apart(kind, analysis):
    with pytest.raises(th.InputError, match=r"as_rows\(x, dim = 1\)"):
        analysis(kind(), torch.randn(6, 6, 3))


def test_noise_ids_one_row_and_a_later_axis_do_not_hide_the_time():
    class RowsLast(ByHand):
        def forward(self, x):
            return super().forward(x.mT)

    for model, x, dim in [
        (ByHand(noise=1.0), torch.randn(6, 4, 3), 1),
        (Tagger(), torch.randint(9, (6, 4)), 1),
        (Recurrent(), torch.randn(6, 1, 3), 1),
        (RowsLast(), torch.randn(6, 3, 4), 2),
    ]:
        with pytest.raises(th.InputError, match=rf"as_rows\(x, dim = {dim}\)"):
            th.run_model(model, x, 2)


@KINDS
def test_one_batch_needs_no_description(kind):
    model, x = kind().eval(), torch.randn(7, 4, 3)
    same(th.run_model(model, x), model(x))
    same(th.run_model(model, x, 7), model(x))


def test_a_model_that_turns_its_input_itself_is_left_alone():
    class Turning(Recurrent):
        def forward(self, x):
            return super().forward(x.transpose(0, 1))

    model, x = Turning(), torch.randn(6, 6, 3)
    same(th.run_model(model, x, 4), model(x))


def test_one_sequence_without_rows_is_not_cut_in_silence():
    class Unbatched(Recurrent):
        def forward(self, x):
            return self.head(self.core(self.embed(x))[0])

    with pytest.warns(th.TorchhooksWarning, match="If `x` is one sequence"):
        th.run_model(Unbatched(), torch.randn(6, 3), 2)


def test_a_model_that_is_said_to_mix_rows_of_one_channel_runs_row_by_row():
    model, x = nn.BatchNorm1d(1, track_running_stats=False), torch.randn(3, 1, 5)
    th.set_model_facts(model, {"mixes_rows": True})
    same(th.run_model(model, x)[1:2], model(x[1:2]))


def twins(every_step=False):
    """The same weights in a model that takes time first, and in one that takes the rows first."""
    model, twin = Recurrent(every_step), Recurrent(every_step, batch_first=True)
    twin.load_state_dict(model.state_dict())
    return model, twin


@pytest.mark.parametrize("every_step", [False, True])
@pytest.mark.parametrize("method", ["gradient", "integrated_gradients", "occlusion"])
def test_attributions_equal_those_of_a_twin_with_its_rows_first(method, every_step):
    (model, twin), x = twins(every_step), torch.randn(4, 4, 3)
    options = {
        "target": 1,
        "method": method,
        "batch_size": 3,
        "positions": 2 if every_step else None,
    }
    for ours, theirs in [(x[:, 0] + 1, x[:, 0] + 1), (th.as_rows(-x), -x.movedim(1, 0))]:
        if method == "gradient":
            ours = theirs = None
        found = th.attribution(model, th.as_rows(x), baseline=ours, **options)
        expected = th.attribution(twin, x.movedim(1, 0), baseline=theirs, **options)
        same(found, expected)
        assert th.axes(found) == th.axes(expected)


def test_a_function_target_gets_the_output_in_the_models_order():
    model, x = Recurrent(every_step=True), torch.randn(4, 4, 3, requires_grad=True)
    (expected,) = torch.autograd.grad(model(x)[2, :, 1].sum(), x)
    found = th.attribution(model, th.as_rows(x), lambda out: out[2, :, 1], "gradient", batch_size=3)
    same(found, expected.movedim(1, 0))


def test_a_sweep_and_edits_count_steps_as_positions():
    (model, twin), x = twins(every_step=True), torch.randn(4, 4, 3)
    rows, first = th.as_rows(x), x.movedim(1, 0)
    options = {"by": "token", "positions": -1}
    found = th.patch_sweep(model, rows, 1, "embed", th.as_rows(-x), **options)
    expected = th.patch_sweep(twin, first, 1, "embed", -first, **options)
    assert [c["score"] for c in found] == pytest.approx([c["score"] for c in expected], abs=1e-6)
    with th.hook_ablate(model, "embed", positions=1):
        edited = th.run_model(model, rows, 3)
    inputs = model.embed(x).index_fill(0, torch.tensor(1), 0)
    same(edited, model.head(model.core(inputs)[0]))
    with pytest.raises(th.InputError, match="both `x` and `source` through as_rows"):
        th.patch_sweep(model, rows, 1, "embed", -x)


def test_targets_meet_their_own_rows_and_steps():
    model, x, y = Recurrent(every_step=True), torch.randn(4, 4, 3), torch.randn(4, 4, 2)

    def late_error(output, target):
        return F.mse_loss(output[2:], target[2:])

    for loss, plain in [("mse", F.mse_loss), (late_error, late_error)]:
        history = th.run_batches(th.Runner(model, loss), th.as_rows(x), th.as_rows(y), 2)
        assert history[1]["loss"] == pytest.approx(plain(model(x[:, 2:]), y[:, 2:]).item())
        found = th.per_sample_grads(model, th.as_rows(x), th.as_rows(y), loss, "head.weight")
        (expected,) = torch.autograd.grad(plain(model(x[:, 1:2]), y[:, 1:2]), model.head.weight)
        same(found["head.weight"][1], expected)
    with pytest.raises(th.InputError, match=r"as_rows\(y, dim\)"):
        th.run_batches(th.Runner(model, "mse"), th.as_rows(x), y)


def test_training_equals_a_plain_loop():
    model, x, y = Recurrent(), torch.randn(7, 6, 3), torch.randint(2, (6,))
    plain = copy.deepcopy(model)
    optimizer = torch.optim.SGD(plain.parameters(), 0.5)
    for rows in (slice(0, 4), slice(4, 6)):
        optimizer.zero_grad()
        F.cross_entropy(plain(x[:, rows]), y[rows]).backward()
        optimizer.step()
    runner = th.Runner(model, "cross_entropy", torch.optim.SGD(model.parameters(), 0.5))
    th.run_batches(runner, th.as_rows(x), y, 4)
    same(model.state_dict(), plain.state_dict())


def test_other_arguments_keep_their_own_order():
    model, x = Attending().eval(), torch.randn(5, 3, 3)
    padding = torch.arange(5) >= torch.tensor([[5], [2], [4]])
    inputs = {"x": th.as_rows(x), "src_key_padding_mask": padding}
    same(th.run_model(model, inputs, 2), model(x, padding))
    means = th.extract_activations(model, inputs, "core", "token_mean", batch_size=2)["core"]
    same(means[1], model.core(model.embed(x[:2, 1:2])).mean((0, 1)))
    lstm, start = nn.LSTM(3, 4), (torch.randn(1, 3, 4), torch.randn(1, 3, 4))
    same(th.run_model(lstm, [th.as_rows(x), tuple(map(th.as_rows, start))], 2), lstm(x, start))


def test_ids_in_a_numpy_array_reach_their_embedding():
    model, words = Tagger(), torch.randint(9, (6, 4))
    same(th.run_model(model, th.as_rows(words.double().numpy()), 3), model(words))


def test_descriptions_of_the_model_see_its_own_shapes():
    model, x = Recurrent(), torch.randn(7, 4, 3)
    assert list(th.layer_info(model, th.as_rows(x))) == list(th.layer_info(model, x))
    assert th.model_graph(model, th.as_rows(x)).nodes == th.model_graph(model, x).nodes
    same(th.model_input(model, th.as_rows(x))["x"], x)
    assert th.model_facts(model, th.as_rows(x))[2][:2] == ("mixes_rows", False)


def test_a_store_tells_the_two_orders_apart(tmp_path):
    model, x = nn.Linear(3, 2), torch.randn(4, 4, 3)
    store = th.extract_activations(model, th.as_rows(x), path=tmp_path / "store")
    same(th.read_activations(store)["(model)"], model(x).movedim(1, 0))
    with pytest.raises(th.StoreError):
        th.extract_activations(model, x.movedim(1, 0), path=store)


@pytest.mark.parametrize(
    ("x", "dim", "message"),
    [
        (np.zeros(3), 1, "no dimension 1"),
        ([[1, 2], [3]], 1, "unequal length"),
        (["a", "b"], 0, "array of numbers"),
        (np.zeros((2, 2)), -1, "`dim` must be"),
    ],
)
def test_bad_descriptions_are_refused(x, dim, message):
    with pytest.raises(th.TorchhooksError, match=message):
        th.as_rows(x, dim)


def integrate_and_fire(x):
    potential, spikes = 0, []
    for step in x:
        potential = potential + 0.05 * step
        spikes.append((potential > 1).float())
        potential = potential - spikes[-1]
    return torch.stack(spikes)


@pytest.mark.parametrize(
    ("forward", "shape"),
    [
        (lambda x: x + nn.functional.pad(x, (0, 0, 0, 0, 2, 0))[:-2], (80, 5, 3)),
        (lambda x: x + torch.arange(len(x))[:, None, None], (80, 5, 3)),
        (lambda x: x.cumsum(0), (80, 5, 3, 1)),
        (integrate_and_fire, (80, 5, 3)),
    ],
)
def test_time_that_two_steps_do_not_show_is_found(forward, shape):
    with pytest.raises(th.InputError, match="as_rows"):
        th.run_model(Net(lambda _, x: forward(x)), torch.rand(shape), batch_size=32)


@pytest.mark.parametrize(
    ("rows", "patch_rows", "positions"), [(4, 4, None), (8, 8, 0), (6, 1, None)]
)
def test_an_extracted_patch_fits_as_many_steps_as_rows(rows, patch_rows, positions):
    model = nn.Sequential(nn.Linear(3, 5), nn.GRU(5, 7))
    x, other = torch.randn(4, rows, 3), torch.randn(4, patch_rows, 3)
    values = th.extract_activations(model, th.as_rows(other), "0")
    with th.hook_patch(model, "0", values, positions=positions):
        found = th.run_model(model, th.as_rows(x), batch_size=4)[0]
    if rows == 4:
        with (
            th.hook_patch(model, "0", values["0"]),
            pytest.warns(th.TorchhooksWarning, match="order"),
        ):
            th.run_model(model, th.as_rows(x))
    steps = slice(None if positions is None else 1)
    x[steps] = other[steps]
    torch.testing.assert_close(found, model(x)[0])


@pytest.mark.parametrize("steps", [4, 6])
def test_a_label_for_each_step_meets_its_classes(steps):
    model = Net(lambda net, x: net.gru(x)[0], gru=nn.GRU(3, 4))
    x, y = torch.randn(steps, 5, 3), torch.randint(4, (steps, 5))
    loss = th.run_batches(th.Runner(model, "cross_entropy"), th.as_rows(x), th.as_rows(y))[0][
        "loss"
    ]
    expected = nn.functional.cross_entropy(model(x).flatten(0, 1), y.flatten())
    assert loss == pytest.approx(expected.item(), 1e-5)
