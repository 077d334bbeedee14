import copy
import gc
import io
import pickle
import weakref

import pytest
import torch
from torch import nn

import torchhooks as th
from toys import hook_count, in_place_model, linear, rows, same


def test_storing_hooks_that_nobody_can_read_remove_themselves():
    model = in_place_model()
    for attach in (th.hook_outputs, th.hook_output, th.Recorder, th.hook_stats) * 3:
        attach(model)
    gc.collect()
    assert hook_count(model) == 0


def test_function_hooks_stay_until_removed_and_then_drop_their_function():
    model, seen = in_place_model(), []

    def note(module, given, output):
        seen.append(1)

    reference, hook = weakref.ref(note), th.Hook(model, note)
    th.Hook(model, lambda m, i, o: seen.append(2))
    del note
    gc.collect()
    model(rows(1))
    th.remove_hooks(model)
    assert (seen, hook_count(model), reference(), hook.removed) == ([1, 2], 0, None, True)


def test_only_our_own_hooks_are_listed_and_removed():
    model = in_place_model()
    model[0].register_forward_hook(lambda *_: None)
    hooks = th.hook_outputs(model, grad=True)
    assert [tuple(row) for row in th.list_hooks(model)] == [
        (name, "output", "backward", False) for name in "01"
    ]
    th.remove_hooks(model)
    assert hooks.removed
    assert hook_count(model) == 1
    assert not vars(model[0]._forward_hooks)


def test_registration_is_all_or_nothing():
    first, scripted = linear([[1]]), torch.jit.script(linear([[1]]))
    for bad in (scripted, "layer"):
        with pytest.raises(th.TorchhooksError):
            th.Hooks([first, bad], lambda m, i, o: None)
    assert hook_count(first) == 0


def test_pause_resume_and_reset():
    layer = linear([[2]])
    with th.hook_outputs(layer) as hooks:
        layer(rows(1))
        th.pause_hooks(layer)
        layer(rows(2))
        same(th.activations(hooks)["(model)"], [[2]])
        th.resume_hooks([hooks])
        layer(rows(3))
        same(hooks.stored[0], [[6]])
        th.reset_hooks(hooks)
        assert hooks.stored == [None]
    with pytest.raises(th.TorchhooksError, match="has been removed"), hooks:
        pass


def test_a_hook_may_remove_itself_and_a_later_one():
    layer, hooks = linear([[2]]), []
    hooks += [th.Hook(layer, lambda m, i, o: th.remove_hooks(hooks)), th.hook_output(layer)]
    same(layer(rows(3)), [[6]])
    assert hook_count(layer) == 0


def saved_and_loaded(model):
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded])
def test_a_copy_has_no_outside_hook(duplicate):
    model = in_place_model()
    plain = pickle.dumps(model)
    hooks = [
        th.hook_outputs(model),
        th.Hooks(model, lambda m, i, o: o),
        th.Recorder(model),
        th.hook_ablate(model, "0"),
        th.register_hook(model, "forward_pre", lambda *_: None),
    ]
    model(torch.ones(1000, 1))
    twin = duplicate(model)
    assert hook_count(twin) == 0
    assert len(pickle.dumps(model)) == pytest.approx(len(plain), abs=40)
    same(twin(rows(3)), [[3, 0]])
    assert hooks[0].stored[0].shape == (1000, 2)


class Skip(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = in_place_model()
        self.skip = th.hook_output(self.body[0], detach=False)
        self.own = th.hook_output(self)

    def forward(self, x):
        return self.body(x) + self.skip.stored


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, saved_and_loaded, lambda m: th.Snapshot(m)[0]]
)
def test_hooks_that_the_model_holds_work_in_the_copy(duplicate):
    model = Skip()
    model(rows(1))
    twin = duplicate(model)
    assert twin.skip.stored is None
    th.remove_hooks(twin)
    same(twin(rows(3)), [[6, -6]])
    same(twin.own.stored, [[6, -6]])
    same(model.skip.stored, [[1, -2]])
    assert th.layer_info(model, input_size=1)[0].output_shape == (1, 2)


def test_gradient_hooks_do_not_keep_the_graph_alive():
    model = in_place_model()
    with th.Hooks(model, lambda m, i, o: None, is_forward=False):
        x = rows(3).requires_grad_()
        reference = weakref.ref(x)
        model(x)
        del x
        assert reference() is None
