"""Every leaf call of real architectures, against plain torch hooks."""

import collections

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.flop_counter import FlopCounterMode

import torchhooks as th
from zoo import ZOO


def first(value):
    return next(leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor))


def reference(model, inputs):
    """Each leaf's outputs are cut off from later writes, and keep their own gradients."""
    calls, handles = collections.defaultdict(list), []
    for name, module in model.named_modules():

        def keep(module, given, output, name=name):
            calls[name].append(tree_map_only(torch.Tensor, torch.clone, output))
            return tree_map_only(torch.Tensor, torch.clone, calls[name][-1])

        if not list(module.children()):
            handles.append(module.register_forward_hook(keep))
    output = first(model(**inputs))
    for handle in handles:
        handle.remove()
    named = {
        name if len(values) == 1 else f"{name}#{i}": value
        for name, values in calls.items()
        for i, value in enumerate(values, 1)
    }
    return output, named


@pytest.mark.filterwarnings("ignore:Nothing was captured")
@pytest.mark.parametrize("name", ZOO)
def test_outputs_and_gradients_of_every_leaf(name):
    model, inputs = ZOO[name]()
    model.eval()
    output, expected = reference(model, inputs)
    weights = torch.randn_like(output)
    ends = {call: first(value) for call, value in expected.items() if first(value).requires_grad}
    parameter = next(model.parameters())
    *found, at_parameter = torch.autograd.grad(
        (output * weights).sum(), [*ends.values(), parameter], allow_unused=True
    )
    gradients = {call: value for call, value in zip(ends, found, strict=True) if value is not None}

    leaves = th.find_layers(model, leaves=True)
    with (
        th.hook_outputs(model, layers=leaves) as values,
        th.hook_outputs(model, layers=leaves, grad=True) as grads,
    ):
        hooked = first(model(**inputs))
        (hooked * weights).sum().backward()

    torch.testing.assert_close(hooked, output)
    torch.testing.assert_close(parameter.grad, at_parameter)
    torch.testing.assert_close(th.activations(values), expected)
    ours = {call: first(value) for call, value in th.activations(grads).items()}
    assert ours.keys() == gradients.keys()
    for call, gradient in gradients.items():
        assert torch.dist(ours[call], gradient) <= 1e-4 * gradient.norm(), call


@pytest.mark.parametrize("name", ZOO)
def test_the_table_matches_a_real_run(name):
    model, inputs = ZOO[name]()
    table = th.layer_info(model, **inputs)
    model.eval()
    attention = torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH)
    with attention, torch.backends.mkldnn.flags(False), FlopCounterMode(display=False) as counter:
        _, expected = reference(model, inputs)
    shapes = [row.output_shape for row in table if row.leaf and row.call]
    assert sorted(shapes) == sorted(tuple(first(value).shape) for value in expected.values())
    assert table.totals["params"] == sum(p.numel() for p in model.parameters())
    assert table.totals["macs"] == counter.get_total_flops() // 2


@pytest.mark.parametrize("name", ["squeezenet1_1", "shufflenet_v2_x0_5", "vit"])
def test_per_sample_gradients_equal_one_backward_per_row(name):
    model, inputs = ZOO[name]()
    model, x, y = model.double().eval(), inputs["x"].double(), torch.tensor([3, 7])
    found = th.per_sample_grads(model, x, y, "cross_entropy")
    for row in range(2):
        loss = torch.nn.functional.cross_entropy(model(x[row, None]), y[row, None])
        expected = torch.autograd.grad(loss, list(model.parameters()))
        torch.testing.assert_close([each[row] for each in found.values()], list(expected))
