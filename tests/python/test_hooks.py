import collections
import dataclasses

import numpy as np
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

import torchhooks as th
from torchhooks.utils.private import COUNTS_STORAGE_USERS
from toys import Net, in_place_model, linear, rows, same


def test_a_later_in_place_layer_does_not_reach_the_stored_output():
    model = in_place_model()
    with th.hook_outputs(model) as hooks:
        model(rows(3))
    same(hooks.stored[0], [[3, -6]])
    same(hooks.stored["1"], [[3, 0]])


def test_an_in_place_layers_input_is_seen_as_it_came():
    model = in_place_model()
    with th.Hook(model[1], lambda module, given, output: given[0]) as hook:
        model(rows(3))
    same(hook.stored, [[3, -6]])


@pytest.mark.parametrize("call", ["__call__", "forward"])
@pytest.mark.parametrize("attach", [th.hook_outputs, lambda model: th.hook_outputs({"r": model.r})])
def test_a_reused_layer_gives_each_call_of_the_latest_pass(call, attach):
    model = Net(lambda m, x: m.r(m.r(x) - 1), r=nn.ReLU())
    with attach(model) as hooks:
        getattr(model, call)(torch.tensor([9.0, 9.0]))
        getattr(model, call)(torch.tensor([-1.0, 3.0]))
    values = th.activations(hooks)
    assert {name: value.tolist() for name, value in values.items()} == {
        "r#1": [0, 3],
        "r#2": [0, 2],
    }
    same(hooks.stored[0], [0, 2])


def test_results_are_in_call_order():
    model = Net(lambda m, x: m.a(m.b(x)), a=nn.Tanh(), b=nn.ReLU())
    with th.hook_outputs(model) as hooks:
        model(rows(1))
    assert list(th.activations(hooks)) == ["b", "a"]


def test_keyword_inputs_are_seen():
    layer = linear([[2]])
    with th.Hook(layer, lambda module, given, output, layer: (layer, given[0].tolist())) as hook:
        layer(input=torch.tensor([3.0]))
    assert hook.stored == ("Linear", [3])


@dataclasses.dataclass(frozen=True)
class Frozen:
    map: torch.Tensor
    extra: object = None


Pair = collections.namedtuple("Pair", "map extra")


def model_output(map, extra):
    from transformers.modeling_outputs import BaseModelOutput

    return BaseModelOutput(last_hidden_state=map)


@pytest.mark.parametrize(
    ("pack", "unpack"),
    [
        (dict, lambda value: value["map"]),
        (Frozen, lambda value: value.map),
        (Pair, lambda value: value.map),
        (lambda map, extra: (extra, [map]), lambda value: value[1][0]),
        (model_output, lambda value: value.last_hidden_state),
    ],
)
def test_nested_values_keep_their_type_and_have_gradients(pack, unpack):
    inner = Net(lambda m, x: pack(map=x * 2, extra=None))
    model = Net(lambda m, x: unpack(m.inner(x)).mul_(5), inner=inner)
    with th.hook_output(inner) as values, th.hook_output(inner, grad=True) as gradients:
        model(rows(3).requires_grad_()).sum().backward()
    assert type(values.stored) is type(pack(map=rows(1), extra=None))
    same(unpack(values.stored), [[6]])
    same(unpack(th.activations(gradients)), [[5]])


def test_a_hook_function_cannot_change_the_model():
    model = nn.Sequential(linear([[2]]), nn.Sigmoid())
    for detach in (True, False):
        model.zero_grad()
        with th.Hooks(model, lambda m, i, o: (i[0].zero_(), o.mul_(10)), detach=detach):
            output = model(rows(0.5))
            output.backward()
        expected = torch.tensor(1.0).sigmoid()
        same(output, [[expected]])
        same(model[0].weight.grad, [[expected * (1 - expected) * 0.5]])


def test_without_detach_the_loss_depends_on_the_stored_value():
    model = in_place_model()
    with th.hook_output(model[0], detach=False) as hook:
        output = model(rows(3))
    same(hook.stored, [[3, -6]])
    same(torch.autograd.grad(output.sum(), hook.stored, retain_graph=True)[0], [[1, 0]])
    hook.stored.sum().backward()
    same(model[0].weight.grad, [[3], [3]])


@pytest.mark.parametrize("shape", [(1, 1), (1, 1, 1)])
def test_gradients_before_an_in_place_relu(shape):
    model = in_place_model()
    model[0].bias = nn.Parameter(torch.zeros(2))  # with a bias, a 3-D output is a view
    with th.hook_outputs(model, grad=True) as hooks:
        model(torch.full(shape, 3.0)).sum().backward()
    assert [g.flatten().tolist() for g in th.activations(hooks).values()] == [[1, 0], [1, 1]]
    assert isinstance(hooks.stored[0], tuple)


def test_backward_functions_get_the_layers_own_share():
    model = Net(lambda m, x: m.f(x).add_(x) + m.same(x) * 7, f=linear([[2]]), same=nn.Identity())
    with th.Hooks(model, lambda m, i, o: (i[0].item(), o[0].item()), is_forward=False) as hooks:
        model(rows(3).requires_grad_() * 1).sum().backward()
    assert hooks.stored == [(2, 1), (7, 7)]


def test_gradient_at_the_input_of_an_in_place_layer():
    model = in_place_model()
    with th.Hook(model[1], lambda m, i, o: (i[0], o[0]), is_forward=False) as hook:
        model(rows(3)).sum().backward()
    same(hook.stored[0], [[1, 0]])
    same(hook.stored[1], [[1, 1]])


def write_through_alias(m, x):
    hidden = m.f(x)
    m.same(hidden).relu_()
    return hidden


def append_to_list(m, x):
    found = [m.f(x)]
    m.same(found)
    return found[1]


@pytest.mark.parametrize(
    ("run", "part"),
    [
        (write_through_alias, nn.Identity()),
        (append_to_list, Net(lambda m, x: x.append(x[0].relu()))),
    ],
)
@pytest.mark.parametrize("options", [{"is_forward": False}, {"detach": False}])
def test_models_that_rely_on_aliasing_are_unchanged(run, part, options):
    model = Net(run, f=linear([[1], [-2]]), same=part)
    with th.Hooks(model, lambda m, i, o: None, **options):
        output = model(rows(3))
        output.sum().backward()
    same(output, [[3, 0]])
    same(model.f.weight.grad, [[3], [0]])


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_fires_once_and_gives_gradients(reentrant):
    def run(m, x):
        for _ in range(2):
            x = checkpoint(m.f, x, use_reentrant=reentrant)
        return x

    model, calls = Net(run, f=linear([[2]])), []
    counter = th.Hooks(model, lambda m, i, o: calls.append(o.square().item()), detach=False)
    with counter, th.hook_outputs(model) as values, th.hook_outputs(model, grad=True) as gradients:
        model(rows(3).requires_grad_()).sum().backward()
    assert calls == [36, 144]
    assert {n: v.item() for n, v in th.activations(values).items()} == {"f#1": 6, "f#2": 12}
    assert {n: v.item() for n, v in th.activations(gradients).items()} == {"f#1": 2, "f#2": 1}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_and_inference_mode(dtype):
    model = in_place_model().to(dtype)
    with th.hook_outputs(model) as hooks:
        for mode in (torch.inference_mode, torch.no_grad):
            with mode():
                model(torch.full((40_000, 1), 3, dtype=dtype))
    assert hooks.stored[0].dtype == dtype
    assert th.to_array(hooks.stored[0])[-1].tolist() == [3, -6]


def test_masked_transformer_encoder_passes_nested_tensors():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    model, x = nn.TransformerEncoder(layer, 2).eval(), torch.randn(2, 3, 8)
    mask = torch.tensor([[False] * 3, [False, True, True]])
    with th.hook_outputs(model) as hooks, torch.no_grad():
        output = model(x, src_key_padding_mask=mask)
    last = th.to_array(hooks.stored[1])
    np.testing.assert_allclose(last[~mask], output[~mask], atol=1e-6)
    assert np.isnan(last[mask]).all()


@pytest.mark.parametrize(
    "hold",
    [lambda t: t, lambda t: t[1:], torch.Tensor.numpy, lambda t: t[1:].numpy(), torch.from_dlpack],
)
def test_a_value_that_is_held_never_changes(hold):
    layer = nn.Tanh()
    with th.hook_output(layer) as hook:
        layer(torch.zeros(100_000))
        held = hold(hook.stored)
        for _ in range(3):
            layer(torch.ones(100_000))
    assert not held.any()


def test_a_held_storage_never_changes_and_a_free_buffer_is_reused():
    layer = nn.Tanh()
    with th.hook_output(layer) as hook:
        layer(torch.zeros(100_000))
        storage = hook.stored.untyped_storage()
        layer(torch.ones(100_000))
        address = hook.stored.data_ptr()
        decoy = layer(torch.ones(100_000))
    assert not torch.empty(0).set_(storage).any()
    assert hook.stored.data_ptr() != decoy.data_ptr()
    assert hook.stored.data_ptr() == address or not COUNTS_STORAGE_USERS


def test_out_proj_is_reported_with_its_cause():
    model = Net(lambda m, x: m.attention(x, x, x), attention=nn.MultiheadAttention(4, 1))
    with th.hook_outputs(model, layers="**") as hooks:
        model(torch.randn(3, 1, 4))
    with pytest.warns(th.TorchhooksWarning, match="attention.out_proj.*without calling it"):
        assert list(th.activations(hooks)) == ["attention"]


def test_a_skipped_layer_does_not_serve_an_earlier_pass():
    model = Net(lambda m, x: m.f(x) if x > 0 else x, f=linear([[2]]))
    with th.hook_outputs(model) as hooks:
        model(rows(1))
        model(rows(-1))
    with pytest.raises(th.TorchhooksError, match="latest forward pass did not call it"):
        th.activations(hooks)


def test_a_compiled_model_hooked_after_its_first_call():
    alone = torch.compile(linear([[2]]), backend="eager")
    nested = torch.compile(nn.Sequential(linear([[2]])), backend="eager")
    alone(rows(1)), nested(rows(1))
    with th.hook_outputs(alone) as hooks:
        alone(rows(3))
    same(hooks.stored[0], [[6]])
    with th.hook_outputs(nested) as hooks:
        nested(rows(3))
        with pytest.raises(th.TorchhooksError, match="compiled"):
            th.activations(hooks)
        th.run_model(nested, rows(3))
    same(th.activations(hooks)["0"], [[6]])


def test_a_model_hooked_before_it_is_compiled():
    torch.compiler.reset()
    model = Net(lambda m, x: m.r(m.r(m.f(x)) - 1), f=linear([[1], [-2]]), r=nn.ReLU(inplace=True))
    with th.hook_outputs(model) as hooks:
        compiled = torch.compile(model, backend="eager")
        compiled(rows(1)), compiled(rows(3))
    found = {name: value.tolist() for name, value in th.activations(hooks).items()}
    assert found == {"f": [[3, -6]], "r#1": [[3, 0]], "r#2": [[2, 0]]}


def test_torchscript_and_exported_models_are_explained():
    model = nn.Sequential(linear([[2]]))
    for frozen in (torch.jit.script(model), torch.jit.trace(model, rows(1))):
        with pytest.raises(th.TorchhooksError, match="TorchScript"):
            th.hook_outputs(frozen)
    exported = torch.export.export(model, (rows(1),)).module()
    with th.hook_outputs(exported, layers="0") as hooks:
        exported(rows(1))
    with pytest.raises(th.TorchhooksError, match="exported"):
        th.activations(hooks)


def test_a_value_that_holds_itself_is_refused():
    loop = []
    loop.append(loop)
    layer = nn.Identity()
    with th.hook_output(layer), pytest.raises(th.TorchhooksError, match="nested more than"):
        layer(loop)


STEPS = {
    "linear": lambda inplace: nn.Linear(4, 4),
    "relu": lambda inplace: nn.LeakyReLU(0.3, inplace=inplace),
    "identity": lambda inplace: nn.Identity(),
    "norm": lambda inplace: nn.LayerNorm(4),
    "view": lambda inplace: Net(lambda m, x: x.transpose(0, 1)),
}


@given(st.lists(st.sampled_from(["linear", "identity", "norm", "view", "relu"]), max_size=6))
def test_in_place_chains_match_their_out_of_place_twins(kinds):
    kinds = ["linear", *kinds]
    writers = " ".join(kind for kind in kinds if kind not in ("identity", "view"))
    assume("relu relu" not in writers)  # torch itself cannot differentiate that
    model, twin = (nn.Sequential(*(STEPS[kind](flag) for kind in kinds)) for flag in (True, False))
    twin.load_state_dict(model.state_dict())
    x, weights = torch.randn(3, 3, 4), torch.randn(3, 3, 4)
    expected = [x]
    for layer in twin:
        expected.append(layer(expected[-1]))
    gradients = torch.autograd.grad((expected[-1] * weights).sum(), expected[1:])
    with th.hook_outputs(model) as values, th.hook_outputs(model, grad=True) as grads:
        (model(x) * weights).sum().backward()
    torch.testing.assert_close(list(th.activations(values).values()), expected[1:])
    torch.testing.assert_close(tuple(th.activations(grads).values()), gradients)
