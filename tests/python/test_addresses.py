"""`name#2` and `name:input`, wherever layers are taken."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import torchhooks as th
from torchhooks.values.address import Address, parse
from toys import Net, in_place_model, linear, rows, same, tiny_learner


@pytest.fixture
def twice():
    """At 7, `f` takes 7 and then 41, and gives 14 and then 82."""
    return Net(lambda m, x: m.f(3 * m.f(x) - 1), f=linear([[2]]))


VALUES = {"f#1": 14, "f#2": 82, "f:input#1": 7, "f:input#2": 41}
GRADIENTS = {"f#1": 6, "f#2": 1, "f:input#1": 12, "f:input#2": 2}


def numbers(result):
    return {name: value.item() for name, value in result.items()}


@given(st.text(min_size=1), st.sampled_from(["", "input"]), st.none() | st.integers(0, 99))
def test_any_address_is_read_as_it_is_printed(path, part, call):
    address = Address(path, part, call)
    assert parse(str(address), path.__eq__) == address


@pytest.mark.parametrize("address", VALUES)
def test_reading(twice, address, tmp_path):
    x = rows(7).requires_grad_()
    with (
        th.hook_outputs(twice, layers=address) as values,
        th.hook_outputs(twice, layers=address, grad=True) as gradients,
        th.Hooks(twice, lambda m, i, o: o + 1, layers=address) as plus_one,
        th.Recorder(twice, address) as recorder,
        th.Recorder(twice, address, "grad_output") as slopes,
        th.hook_stats(twice, address, grad=True) as stats,
    ):
        twice(x).backward()
        assert {hook.layer for hook in th.list_hooks(twice)} == {address}
    value, gradient = {address: VALUES[address]}, {address: GRADIENTS[address]}
    assert numbers(th.activations(values)) == numbers(recorder.data) == value
    assert numbers(th.activations(gradients)) == numbers(slopes.data) == gradient
    assert plus_one[address].stored == VALUES[address] + 1
    assert [(r.layer, r.mean, r.grad_norm) for r in stats.rows()] == [
        (address, VALUES[address], GRADIENTS[address])
    ]
    assert numbers(th.extract_activations(twice, x, address)) == value
    assert numbers(th.layer_gradients(twice.requires_grad_(False), x, address)) == gradient
    th.extract_activations(twice, x, ["f", "f:input"], path=tmp_path)
    assert numbers(th.read_activations(tmp_path, address)) == value


@pytest.mark.parametrize(
    ("address", "expected"), [("f#1", 10), ("f#2", 2), ("f:input#1", 22), ("f:input#2", 4)]
)
def test_editing(twice, address, expected):
    for attach in (
        lambda: th.hook_ablate(twice, address, value=2),
        lambda: th.hook_edit(twice, address, lambda value: value * 0 + 2),
        lambda: th.hook_patch(twice, address, rows(2)),
        lambda: th.hook_patch(twice, address, {address: rows(2)}),
    ):
        with attach():
            same(twice(rows(7)), [[expected]])


def test_the_input_of_an_in_place_layer():
    model = in_place_model()
    with th.hook_outputs(model, layers="*:input") as hooks:
        model(rows(3))
    same(hooks.stored["1:input"], [[3, -6]])
    same(th.layer_gradients(model, rows(3), "1:input", lambda o: o.sum())["1:input"], [[1, 0]])


def test_early_stopping_options_and_dropping_by_call(twice):
    x = rows(*range(9))
    same(th.extract_activations(twice, x, "f#1", batch_size=2)["f#1"], x * 2)
    found = th.extract_activations(twice, x, ["f", "f#2"], pool={"f#2": lambda value: -value})
    assert {name: value[7].item() for name, value in found.items()} == {"f#1": 14, "f#2": -82}
    with th.Recorder(twice, ["f#1", "f#2"]) as recorder:
        twice(x)
        recorder.drop("f#1")
    assert recorder.samples == {"f#2": 9}


def test_a_modules_own_name_wins():
    model = nn.Sequential()
    for name, weight in (("f", 2), ("f#2", 3), ("f:input", 5)):
        model.add_module(name, linear([[weight]]))
    found = th.extract_activations(model, rows(1), ["f#2", "f:input", "f#2:input"])
    assert numbers(found) == {"f#2:input": 2, "f#2": 6, "f:input": 30}


def test_a_callback_and_find_layers():
    learn, callback = tiny_learner(), th.HookCallback("2:input")
    learn.fit(1, cbs=callback)
    assert callback.hooks.stored["2:input"].shape == (5, 5)
    assert th.find_layers(learn, "*:input", type="Linear") == ["0:input", "2:input"]


def test_addresses_that_mean_nothing(twice):
    for address, message in (
        ("f#0", "from 1"),
        ("f:inpt", "no part 'inpt'"),
        ("g#1", "'g'"),
        ("f#1:input", "f:input#1"),
    ):
        with pytest.raises(th.LayerError, match=message):
            th.hook_outputs(twice, layers=address)
    with pytest.raises(th.LayerError, match="share its parameters"):
        th.freeze(twice, layers="f#2")
    with pytest.warns(th.TorchhooksWarning, match="'f#3'.*not 3 times"):
        assert list(th.extract_activations(twice, torch.ones(1, 1), ["f#1", "f#3"])) == ["f#1"]
