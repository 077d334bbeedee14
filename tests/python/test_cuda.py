"""What needs a real GPU. The tests in tests/devices run on any device."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torchhooks as th
from toys import Net, rows, same

pytestmark = pytest.mark.gpu


def cnn():
    layers = (nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(True), nn.Flatten(), nn.Linear(144, 3))
    return nn.Sequential(*layers).double().eval()


def test_statistics_never_wait_for_the_device():
    model, x = cnn().float().train(), torch.randn(8, 3, 8, 8) + 100
    twin, on_device = copy.deepcopy(model).cuda(), x.cuda()
    with th.hook_stats(model, hist=True, grad=True) as expected:
        model(x).square().sum().backward()
    with (
        th.hook_stats(twin, hist=True, grad=True) as found,
        torch.backends.cudnn.flags(allow_tf32=False),
    ):
        torch.cuda.set_sync_debug_mode("error")
        try:
            twin(on_device).square().sum().backward()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    for ours, theirs in zip(found.rows(), expected.rows(), strict=True):
        for field in ("mean", "sd", "near_zero", "nonfinite", "grad_norm"):
            assert getattr(ours, field) == pytest.approx(getattr(theirs, field), 2e-3, 2e-3)
        assert ours.hist == pytest.approx(theirs.hist, abs=2)


def test_recurrent_gradients_and_recorded_reductions():
    model = Net(lambda m, x: m.rnn(x)[0][:, -1], rnn=nn.LSTM(2, 3, batch_first=True)).double()
    x = torch.randn(4, 5, 2).double()
    expected = th.per_sample_grads(model, x, None, lambda output, _: output.sum())
    torch.testing.assert_close(
        th.per_sample_grads(model.cuda(), x, None, lambda o, _: o.sum()), expected
    )
    with th.Recorder(model, reduction="var") as recorder:
        th.run_model(model, x, 3)
    same(recorder.data["rnn"], model.rnn(x.cuda())[0].var(0).cpu())


def test_switch_device_puts_each_tensor_back():
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Linear(2, 2), nn.PReLU().cuda())
    model[2].weight = model[0].weight
    optimizer = torch.optim.Adam(model[:3].parameters())

    def step(device):
        F.relu(model[:3](torch.randn(4, 2, device=device))).sum().backward()
        optimizer.step()

    step("cpu")
    with pytest.raises(KeyError), th.switch_device(model, "cuda", optimizer):
        assert th.device(model).type == "cuda"
        step("cuda")
        trained, snapshot = model[0].weight.tolist(), th.Snapshot(model)
        raise KeyError
    assert (th.device(model[:3]).type, th.device(model[3]).type) == ("cpu", "cuda")
    assert model[2].weight is model[0].weight
    assert model[0].weight.tolist() == trained
    assert (model[1].num_batches_tracked, th.device(snapshot[0]).type) == (2, "cpu")
    step("cpu")
    snapshot.restore(model)
    assert model[0].weight.tolist() == trained


def test_switch_device_moves_a_tensor():
    tensor = rows(1)
    with th.switch_device(tensor, "cuda"):
        assert tensor.add_(1).is_cuda
    assert (tensor.is_cpu, tensor.item()) == (True, 2)


def test_the_pipeline_gives_the_cpus_rows(tmp_path):
    model, pictures = cnn(), th.as_images(torch.rand(100, 8, 8, 3))
    expected = th.extract_activations(model, pictures, batch_size=7)
    torch.testing.assert_close(
        th.extract_activations(model.cuda(), pictures, batch_size=7), expected
    )
    store = th.extract_activations(model, pictures, batch_size=7, path=tmp_path / "s")
    torch.testing.assert_close(th.read_activations(store), expected)


def test_many_statistics_leave_the_device_without_a_wait(monkeypatch):
    monkeypatch.setattr("torchhooks.analyses.training.statistics._MOST_LEFT_ON_DEVICE", 2)
    model, x = nn.Sequential(nn.ReLU()).cuda(), torch.arange(9.0, device="cuda")[:, None, None]
    with th.hook_stats(model) as stats:
        torch.cuda.set_sync_debug_mode("error")
        try:
            for batch in x:
                model(batch)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert [row.mean for row in stats.rows()] == list(range(9))


@pytest.mark.parametrize(
    "job",
    [
        lambda m, x: [line.surprisal for line in th.surprisal(m, x)],
        lambda m, x: [line.probability for line in th.logit_lens(m, x, " the")],
        lambda m, x: [line.contribution for line in th.logit_attribution(m, x, " the")],
        lambda m, x: [c["score"] for c in th.patch_sweep(m, x, 9, "**.h.*", None, "token", "mean")],
        lambda m, x: th.attention_maps(m, x),
        lambda m, x: th.attribution(m, x, " the", steps=None),
    ],
)
def test_language_analyses_equal_the_cpus(job, gpt2):
    x, twin = ["The cat sat on", "It was"], copy.deepcopy(gpt2).cuda()
    torch.testing.assert_close(job(twin, x), job(gpt2, x), atol=2e-2, rtol=1e-2, equal_nan=True)
