import copy
import pickle

import pytest
import torch
from torch import nn

import torchhooks as th
from torchhooks.state import devices
from toys import Net, rows, same, tiny_learner


def trainable(model):
    return [name for name, parameter in model.named_parameters() if parameter.requires_grad]


def test_kinds_go_by_a_parameters_own_name():
    parts = {"bias_net": nn.GRU(1, 1), "weights": nn.MultiheadAttention(1, 1)}
    model = Net(None, scale=nn.Parameter(torch.ones(1)), **parts)
    weights = ["bias_net.weight_ih_l0", "bias_net.weight_hh_l0", "weights.in_proj_weight"]
    assert th.freeze(model, weight=False) is model
    assert trainable(model) == ["scale", *weights, "weights.out_proj.weight"]
    assert th.weight_parameters(model).names == trainable(model)[1:]
    assert trainable(th.freeze(model)) == []
    assert trainable(th.unfreeze(model, weight=False)) == th.bias_parameters(model).names
    assert [name for name, _ in th.named_parameters(model, "_hh", "p")] == [
        "p.bias_net.weight_hh_l0",
        "p.bias_net.bias_hh_l0",
    ]
    assert th.weight_parameters(model, recurse=False) == []


def test_layers_and_except_cover_what_is_inside():
    model = nn.Sequential(nn.Sequential(nn.PReLU(), nn.PReLU()), nn.PReLU())
    assert trainable(th.freeze(model, layers="0", except_="0.1")) == ["0.1.weight", "1.weight"]


@pytest.mark.parametrize(
    "duplicate", [lambda m: m, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))]
)
@pytest.mark.parametrize("affine", [True, False])
def test_frozen_norm_statistics_stay_put(duplicate, affine):
    model = duplicate(th.freeze(nn.Sequential(nn.BatchNorm1d(1, affine=affine))))
    model.train()(rows(4, 6))
    same(model[0].running_mean, [0])
    th.unfreeze(model)(rows(4, 6))
    same(model[0].running_mean, [0.5])
    th.freeze(model, norm_stats=False).train()(rows(4, 6))
    same(model[0].running_mean, [0.95])


def test_freezing_one_owner_of_a_tied_parameter_warns():
    model = nn.Sequential(nn.PReLU(), nn.PReLU())
    model[1].weight = model[0].weight
    with pytest.warns(th.TorchhooksWarning, match=r"'1\.weight', which is frozen too"):
        th.freeze(model, layers="0")


def test_an_old_gradient_does_not_move_a_frozen_parameter():
    layer = nn.PReLU()
    optimizer = torch.optim.SGD(layer.parameters(), 1)
    layer(rows(-1)).backward()
    th.freeze(layer)
    optimizer.step()
    same(layer.weight, [0.25])


def test_a_learner_freezes_as_fastai_does():
    learn = tiny_learner()
    learn.splitter = lambda model: [list(model[i].parameters()) for i in (0, 2)]
    assert trainable(th.freeze(learn).model) == ["2.weight", "2.bias"]
    assert len(trainable(th.unfreeze(learn).model)) == 4
    assert trainable(th.freeze(learn, layers="2").model) == ["0.weight", "0.bias"]


def test_device():
    model = nn.BatchNorm1d(1)
    assert th.device(model) == th.device(rows(1)) == torch.device("cpu")
    model.running_mean = model.running_mean.to("meta")
    assert th.device(model) is th.device(nn.ReLU()) is None


@pytest.mark.parametrize(("target", "message"), [("meta", "lose"), ("cuda:99", "not available")])
def test_a_move_that_would_lose_data_is_refused(target, message):
    layer = nn.PReLU()
    with pytest.raises(th.TorchhooksError, match=message), th.switch_device(layer, target):
        pass
    same(layer.weight, [0.25])


def test_switch_device_decorates():
    layer = nn.PReLU()
    where = th.switch_device(layer, "cpu")(lambda: th.device(layer).type)
    assert [where(), where()] == ["cpu", "cpu"]


def test_a_move_takes_gradients_and_optimizer_state_along_and_keeps_shared_memory(monkeypatch):
    # To torch "cpu:0" is another device than "cpu", so a move to it copies.
    monkeypatch.setattr(devices, "available_device", torch.device)
    layer = nn.Linear(2, 2)
    layer.register_buffer("alias", layer.weight.detach())
    optimizer = torch.optim.Adam(layer.parameters())
    layer(torch.ones(2)).sum().backward()
    optimizer.step()
    state = optimizer.state[layer.weight]
    tensors = [layer.weight, layer.weight.grad, state["exp_avg"], state["step"]]
    before = [tensor.detach() for tensor in tensors]
    with th.switch_device(layer, "cpu:0", optimizer):
        moved = [a.data_ptr() != b.data_ptr() for a, b in zip(tensors, before, strict=True)]
    assert moved == [True, True, True, False]
    assert layer.alias.data_ptr() == layer.weight.data_ptr()
    torch.testing.assert_close(tensors, before)
