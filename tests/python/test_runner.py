import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torch.utils.hooks import RemovableHandle

import torchhooks as th
from toys import linear, rows, same


@pytest.mark.parametrize("as_loader", [False, True])
def test_training_equals_a_hand_written_loop(as_loader):
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 2)).eval()
    twin, x, y = copy.deepcopy(model).train(), torch.randn(10, 3), torch.randint(2, (10,))
    optimizer, expected = torch.optim.SGD(twin.parameters(), 0.1), []
    for inputs, labels in [*zip(x.split(4), y.split(4), strict=True)] * 2:
        optimizer.zero_grad()
        loss = F.cross_entropy(twin(inputs), labels)
        loss.backward()
        optimizer.step()
        expected.append(loss.item())
    runner = th.Runner(model, "cross_entropy", torch.optim.SGD(model.parameters(), 0.1))
    data = (DataLoader(TensorDataset(x, y), 4), None) if as_loader else (x, y.double().numpy(), 4)
    history = th.run_batches(runner, *data, epochs=2)
    assert [row["loss"] for row in history] == pytest.approx(expected)
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
    assert not model.training


def test_shuffling_keeps_rows_with_their_targets():
    runner, seen = th.Runner(linear([[2]]), "mse"), []
    runner.register_batch_start_hook(lambda *args: seen.extend(args[3][0].flatten().tolist()))
    history = th.run_batches(runner, rows(*range(9)), np.arange(9) * 2, 4, shuffle=True)
    assert [row["loss"] for row in history] == [0, 0, 0]
    assert sorted(seen) == list(range(9)) != seen


def test_lbfgs_and_named_losses():
    layer = linear([[0]])
    losses = {"fit": nn.MSELoss(), "size": lambda output, target: layer.weight.square().sum()}
    runner = th.Runner(layer, losses, torch.optim.LBFGS(layer.parameters()))
    first = th.run_batches(runner, rows(1), [4.0])[0]
    assert (first["loss"], first["fit"], first["size"]) == (16, 16, 0)
    same(layer.weight, [[2]])


@pytest.mark.parametrize(
    ("loss", "y", "message"),
    [
        ("cross_entropy", [1, 2], "from 0 to 1"),
        ("mse", [1, 2], "shape 2,"),
        ("mse", [1], "2 rows"),
        ("bce_with_logits", [[1, 2], [1, 1]], "targets from 0 to 1"),
    ],
)
def test_targets_that_do_not_fit(loss, y, message):
    with pytest.raises(th.TorchhooksError, match=message):
        th.run_batches(th.Runner(nn.Linear(1, 2), loss), rows(1, 2), y)


def test_another_models_optimizer_is_refused():
    runner = th.Runner(linear([[1]]), "mse", torch.optim.SGD(linear([[1]]).parameters(), 1))
    with pytest.raises(th.TorchhooksError, match="another model"):
        th.run_batches(runner, rows(1), [2])


def test_events_get_their_arguments_in_order():
    runner, log = th.Runner(linear([[2]]), "mse"), []
    handle = runner.register_batch_start_hook(lambda *args: log.append(args[:3]))
    runner.register_batch_end_hook(lambda *a: log.append((*a[:3], a[4].sum().item(), a[5])))
    th.run_batches(runner, rows(1, 1, 3), [0, 0, 0], batch_size=2, epochs=2)
    assert isinstance(handle, RemovableHandle)
    assert log[:5] == [
        (0, 0, 2),
        (0, 2, 2, 4, {"loss": 4}),
        (0, 2, 1),
        (0, 3, 1, 6, {"loss": 36}),
        (1, 3, 2),
    ]


def test_a_hook_may_remove_itself_or_another():
    runner, log, handles = th.Runner(linear([[2]])), [], []

    def first(*args):
        log.append("first")
        th.remove_hooks(handles[:2])

    for hook in (first, lambda *_: log.append("second"), lambda *_: log.append("third")):
        handles.append(runner.register_batch_end_hook(hook))
    th.run_batches(runner, rows(1, 2), batch_size=1)
    assert log == ["first", "third", "third"]


def test_register_hook_passes_a_result_back_only_on_request():
    layer = linear([[2]])
    for modify, expected in ((False, 6), (True, 60)):
        with th.register_hook(layer, "forward_pre", lambda m, args: [args[0] * 10], modify):
            assert [row.kind for row in th.list_hooks(layer)] == ["event"]
            same(layer(rows(3)), [[expected]])
    same(layer(rows(3)), [[6]])
    with pytest.raises(th.TorchhooksError, match=r"no event 'step'.*'forward_pre'"):
        th.register_hook(layer, "step", print)


def test_validation_is_in_eval_mode_and_leaves_training_as_it_was():
    x, y, first = (
        torch.randn(20, 3),
        torch.randn(20, 1),
        nn.Sequential(nn.Linear(3, 1), nn.Dropout()),
    )
    histories, ends = [], []
    for options in ({}, {"x_valid": x[:7], "y_valid": y[:7]}):
        torch.manual_seed(1)
        model = copy.deepcopy(first)
        runner = th.Runner(model, "mse", torch.optim.SGD(model.parameters(), 0.1))
        runner.register_epoch_end_hook(lambda *args: ends.append(args))
        histories.append(th.run_batches(runner, x, y, 6, epochs=2, shuffle=True, **options))
    plain, validated = ([batch["loss"] for batch in history] for history in histories)
    assert plain == validated and model.training
    assert ["valid_loss" in batch for batch in histories[1]] == [False, False, False, True] * 2
    expected = {
        "loss": np.average(plain[4:], weights=[6, 6, 6, 2]),
        "valid_loss": F.mse_loss(model.eval()(x[:7]), y[:7]).item(),
    }
    assert ends[-1] == (1, 40, pytest.approx(expected))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"x_valid": rows(1)}, "needs `y_valid`"),
        ({"y_valid": rows(1)}, "needs `x_valid`"),
        ({"x_valid": rows(1), "y_valid": rows(1, 2)}, "validation data"),
    ],
)
def test_faulty_validation_data_is_refused_before_training(options, message):
    model = linear([[2]])
    runner = th.Runner(model, "mse", torch.optim.SGD(model.parameters(), 0.1))
    with pytest.raises(th.TorchhooksError, match=message):
        th.run_batches(runner, rows(1), rows(0), **options)
    assert model.weight.item() == 2
