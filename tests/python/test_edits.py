import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import torchhooks as th
from toys import Net, in_place_model, linear, rows, same


def test_edits_apply_in_order_and_before_observers():
    layer, seen = linear([[2]]), []
    layer.register_forward_hook(lambda m, i, o: seen.append(o.item()))
    with (
        th.hook_output(layer) as hook,
        th.hook_edit(layer, None, lambda value: value + 1),
        th.hook_edit(layer, None, lambda value: value.mul_(10)) as last,
    ):
        layer(rows(3)).backward()
        same(hook.stored, [[70]])
        last.pause()
        layer(rows(3))
    layer(rows(3))
    assert seen == [70, 7, 6]
    same(layer.weight.grad, [[30]])


def test_input_edits_reach_keywords_and_spare_the_callers_tensor():
    layer, x = linear([[2]]), rows(3)
    with (
        th.hook_edit(layer, None, torch.Tensor.neg_, "input"),
        th.Recorder(layer, what="input") as seen,
    ):
        same(layer(input=x), [[-6]])
    same(seen.data["(model)"], [[-3]])
    same(x, [[3]])


def test_an_edit_is_repeated_when_a_checkpoint_recomputes():
    model = Net(
        lambda m, x: checkpoint(lambda t: m.f(t) ** 2, x, use_reentrant=False), f=linear([[2]])
    )
    with th.hook_edit(model, "f", lambda value: value + 1):
        model(rows(3)).backward()
    same(model.f.weight.grad, [[2 * 7 * 3]])


def test_an_array_is_a_constant_and_is_not_written_to():
    model, replacement = in_place_model(), np.array([[-1, 5]], dtype=np.float32)
    with th.hook_edit(model, "0", lambda value: replacement):
        with pytest.warns(th.TorchhooksWarning, match="constant"):
            output = model(rows(3))
        output.sum().backward()
    same(output, [[0, 5]])
    assert replacement.tolist() == [[-1, 5]]


@pytest.mark.parametrize(
    ("options", "expected", "gradient"),
    [
        ({}, [[0, 0], [0, 0]], [0, 0]),
        ({"units": 1, "value": 7}, [[1, 7], [3, 7]], [4, 0]),
        ({"units": [1, 0], "value": [7, 8], "dim": -1}, [[8, 7], [8, 7]], [0, 0]),
        ({"units": 0, "dim": 0}, [[0, 0], [3, -6]], [3, 3]),
        ({"units": 1, "value": "mean"}, [[1, -4], [3, -4]], [4, 4]),
    ],
)
def test_ablation(options, expected, gradient):
    layer = linear([[1], [-2]])
    with th.hook_ablate(layer, None, **options):
        output = layer(rows(1, 3))
    output.sum().backward()
    same(output, expected)
    same(layer.weight.grad.flatten(), gradient)


def test_tuples_and_model_outputs_keep_their_other_parts(minilm):
    lstm, x = nn.LSTM(1, 2), rows(1, 2)
    with th.hook_ablate(lstm, None):
        output, (state, _) = lstm(x)
    assert not output.any()
    same(state, lstm(x)[1][0])
    with th.hook_ablate(minilm, "encoder", value=1):
        assert (th.run_model(minilm, "text").last_hidden_state == 1).all()


def test_patching_each_call_of_a_reused_layer():
    model = Net(lambda m, x: m.f(x) + m.f(x * 10), f=linear([[1], [2]]))
    with th.hook_outputs(model) as hooks:
        model(rows(1))
    with th.hook_patch(model, "f", hooks, units=1):
        same(model(rows(5, 6)), [[55, 22], [66, 22]])


def test_patching_the_last_block_reproduces_the_other_prompt(gpt2):
    with th.hook_outputs(gpt2, layers="transformer.h.5") as hooks:
        expected = th.run_model(gpt2, "The capital of France is").logits
    with th.hook_patch(gpt2, "transformer.h.5", th.activations(hooks)):
        assert torch.equal(th.run_model(gpt2, "The colour of grass is").logits, expected)


@pytest.mark.parametrize(
    ("attach", "message"),
    [
        (lambda m: th.hook_edit(m, "0", lambda value: value[:, :1]), "'0' has shape 1x1"),
        (lambda m: th.hook_edit(m, "0", lambda value: None), "'0' must return"),
        (lambda m: th.hook_ablate(m, "0", 2), "'0' has 2 units.*unit 2 is out of range"),
        (lambda m: th.hook_ablate(m, "0", 0, dim=2), "no dimension 2"),
        (lambda m: th.hook_patch(m, "0", torch.ones(1, 3)), "'0' has shape 1x3"),
        (lambda m: th.hook_patch(m, "0", {"1": torch.ones(1, 2)}), "has no '0'"),
    ],
)
def test_replacements_that_do_not_fit(attach, message):
    model = in_place_model()
    with pytest.raises(th.TorchhooksError, match=message), attach(model):
        model(rows(3))
