import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import _get_current_function_mode_stack as modes
from torch.utils.checkpoint import checkpoint

import torchhooks as th
from tiny import ids_of, tiny
from toys import hook_count, linear, rows, same


class Block(nn.Module):
    """For x = 1 its sums are -1 and 4, and its output is 8."""

    def __init__(self):
        super().__init__()
        self.inner = linear([[-2]])

    def forward(self, x):
        out = self.inner(x)
        out += x
        F.relu(out, inplace=True)
        return torch.add(out, 4 * x) * 2


@pytest.fixture
def model():
    yield nn.Sequential(Block())
    assert not modes()


def test_a_sum_is_read_before_it_is_overwritten(model):
    x = rows(1, -1)
    with th.hook_outputs(model, layers=["0:add", "0:relu", "0:mul#2"]) as hooks:
        same(model(x), [[8], [-6]])
        assert hook_count(copy.deepcopy(model)) == 0
    found = {name: value.flatten().tolist() for name, value in th.activations(hooks).items()}
    assert found == {"0:add#1": [-1, 1], "0:relu": [0, 1], "0:add#2": [4, -3], "0:mul#2": [8, -6]}
    assert hook_count(model) == 0


def test_every_reader_takes_an_operation(model, tmp_path):
    x = torch.arange(-20.0, 20)[:, None]
    same(th.extract_activations(model, x, "0:add#1", batch_size=7)["0:add#1"], -x)
    th.extract_activations(model, x, "0:add", path=tmp_path)
    same(th.read_activations(tmp_path, "0:add#1")["0:add#1"], -x)
    with (
        th.Recorder(model, "0:relu", reduction="mean") as recorder,
        th.hook_stats(model, "0:add#1") as stats,
        th.Hooks(model, lambda m, given, out: given[0] + out, layers="0:add#1") as hooks,
    ):
        model(x)
    same(recorder.data["0:relu"], (-x).relu().mean(0))
    assert stats.rows()[0].mean == 0.5
    same(hooks.stored[0], -3 * x)


@pytest.mark.parametrize("frozen", [False, True])
def test_gradients_at_operations_in_place(model, frozen):
    found = th.layer_gradients(model.requires_grad_(not frozen), rows(1, -1), ["0:add", "0:relu"])
    same(found["0:add#1"], [[0], [2]]), same(found["0:relu"], [[2], [2]])
    same(found["0:add#2"], [[2], [2]])


@pytest.mark.parametrize(
    "run", [lambda m, x: m(x), lambda m, x: checkpoint(m, x, use_reentrant=False)]
)
def test_an_edit_reaches_an_operation_whose_result_is_not_used(model, run):
    with th.hook_edit(model, "0:relu", lambda value: value * 10):
        output = run(model, rows(-1))
    output.backward()
    same(output, [[12]]), same(model[0].inner.weight.grad, [[-20]])


def test_the_operations_of_hooks_and_children_are_not_the_modules_own(model):
    model[0].register_forward_pre_hook(lambda m, args: (args[0] + 0,))
    model[0].register_forward_hook(lambda m, args, out: out + 0)
    with (
        th.hook_edit(model, "0", lambda value: value + 0),
        th.hook_edit(model, "0.inner", lambda value: value + 0),
        th.hook_outputs(model, layers=["0:add", "(model):add"]) as hooks,
    ):
        model(rows(1))
        with pytest.warns(th.TorchhooksWarning, match=r"\(model\):add.*find_ops"):
            assert list(th.activations(hooks)) == ["0:add#1", "0:add#2"]


def test_only_the_module_that_was_asked_about_pays(model):
    seen, model = [], nn.Sequential(model[0], nn.Identity())
    model[1].register_forward_hook(lambda *_: seen.append(len(modes())))
    with th.hook_outputs(model, layers="0:add"):
        model(rows(1))
    assert seen == [0]


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_a_pass_that_breaks_off_leaves_no_mode_behind(model, error):
    def fail(*args):
        raise error

    with th.hook_outputs(model, layers="0:add") as hooks:
        with model[0].inner.register_forward_hook(fail), pytest.raises(error):
            model(rows(1))
        assert error is KeyboardInterrupt or not modes()
        model(rows(1))
        assert not modes() and len(th.activations(hooks)) == 2


def test_a_mistyped_part_is_refused_at_once(model):
    with pytest.raises(th.LayerError, match="Did you mean 'softmax'"):
        th.hook_outputs(model, layers="0:softmx")


def test_resnets_sums_are_its_branches_added_up(resnet, photos):
    layers = ["layer1.0:input", "layer1.0.bn2", "layer1.0:add"]
    found = th.extract_activations(resnet, photos, layers)
    same(found["layer1.0:add"], found["layer1.0:input"] + found["layer1.0.bn2"])
    assert th.axes(found)["layer1.0:add"] == ("row", "channel", "height", "width")
    listed = th.find_ops(resnet, photos[0], "layer1.*")
    assert listed == [(f"layer1.{n}:add", "add", (1, 64, 56, 56)) for n in (0, 1)]


def test_operations_on_texts_have_each_rows_own_tokens():
    model, texts = tiny("gpt2"), ["w1", "w2 w3 w4"]
    pooled = th.extract_activations(model, texts, "h.0:add#2", "token_mean")["h.0:add#2"]
    alone = [model(ids_of(t), output_hidden_states=True).hidden_states[1].mean(1) for t in texts]
    same(pooled, torch.cat(alone))


@pytest.mark.parametrize("name", ["gpt2", "llama", "bert"])
def test_every_listed_operation_can_be_hooked_and_changes_nothing(name):
    model, texts = tiny(name), ["w1", "w2 w3 w4"]
    listed, plain = th.find_ops(model, texts), th.run_model(model, texts)[0]
    with th.hook_outputs(model, layers=[op.layer for op in listed]) as hooks:
        assert torch.equal(th.run_model(model, texts)[0], plain)
    found = th.activations(hooks)
    assert list(found) == [op.layer for op in listed]
    assert all(found[op.layer].shape == op.shape for op in listed if op.op == "add")
