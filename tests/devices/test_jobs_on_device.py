"""What the battery does not run: hooks on the user's own passes, state, stores and comparisons."""

import copy
import threading

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import torchhooks as th
from battery import ANSWER, TEXTS
from tiny import ids_of, tiny
from torchhooks.bridge.functions import RFunction
from toys import Net, in_place_model, rows, same

CLOSE = {"atol": 1e-4, "rtol": 1e-3, "equal_nan": True, "check_device": False}


def cnn():
    layers = (nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(True), nn.Flatten(), nn.Linear(144, 3))
    return nn.Sequential(*layers).eval()


def llama(**options):
    return tiny("llama", "AutoModelForCausalLM", initializer_range=0.2, **options)


def check_like_cpu(device, model, job):
    """`job` gets a model, and a function that puts numbers into a tensor where that model is."""
    twin = copy.deepcopy(model).to(device)
    th.set_seed(0)
    expected = job(model, torch.as_tensor)
    th.set_seed(0)
    values = job(twin, lambda numbers: torch.as_tensor(numbers).to(device))
    torch.testing.assert_close(values, expected, check_dtype=False, **CLOSE)


def test_the_device_refuses_to_mix_and_has_its_own_autograd_thread(device):
    x, threads = torch.ones(2, device=device, requires_grad=True), []
    with pytest.raises(RuntimeError, match="same device"):
        x + torch.ones(2)
    with pytest.raises(TypeError, match="numpy"):
        x.detach().numpy()
    x.register_hook(lambda _: threads.append(threading.get_ident()))
    x.square().sum().backward()
    assert x.grad.tolist() == [2, 2]
    assert threads != [threading.get_ident()]


# Hooks on the user's own passes.


@pytest.mark.parametrize("cpu", [False, True])
def test_hooks_keep_values_and_gradients_where_asked(device, cpu):
    model = in_place_model().to(device)
    with (
        th.hook_outputs(model, cpu=cpu) as values,
        th.hook_outputs(model, cpu=cpu, grad=True) as gradients,
    ):
        model(rows(3).to(device)).sum().backward()
    same(values.stored[0].cpu(), [[3, -6]])
    same(gradients.stored[0][0].cpu(), [[1, 0]])
    assert values.stored[0].is_cpu == gradients.stored[0][0].is_cpu == cpu


def test_an_r_function_gets_gradients_on_rs_thread(device):
    threads, model = [], in_place_model().to(device)

    def guarded(parcel, layer):
        threads.append(threading.get_ident())
        return "value", None

    with th.Hooks(model, RFunction(guarded, ["m", "i", "o"]), is_forward=False):
        model(rows(3).to(device)).sum().backward()
    assert threads == [threading.get_ident()] * 2
    assert torch._C._is_multithreading_enabled()


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_recomputes_with_its_edit_and_is_recorded_once(device, reentrant):
    """The recomputation runs on autograd's thread, after the edit is gone."""

    def run(model, x):
        return model.head(checkpoint(model.body, x, use_reentrant=reentrant))

    body = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 4))
    model, x = Net(run, body=body, head=nn.Linear(4, 1)).to(device), torch.randn(5, 3).to(device)
    with th.Recorder(model, "body.1") as recorder, th.hook_output(body[1], grad=True) as gradient:
        with th.hook_ablate(model, "body.0", 0):
            loss = model(x.requires_grad_()).sum()
        loss.backward()
    hidden = (body[0](x) * torch.tensor([0.0, 1, 1, 1]).to(device)).tanh()
    wanted = torch.autograd.grad(model.head(body[2](hidden)).sum(), (hidden, body[0].weight))
    torch.testing.assert_close((th.activations(gradient), body[0].weight.grad), wanted, **CLOSE)
    torch.testing.assert_close(recorder.data["body.1"], hidden.detach(), **CLOSE)


def test_statistics(device):
    x = torch.randn(8, 3, 8, 8) + 100

    def job(model, here):
        with th.hook_stats(model, hist=True, grad=True) as stats:
            model(here(x)).square().sum().backward()
        lines = stats.rows()
        assert all(sum(line.hist) for line in lines[1:])
        return [(line.mean, line.sd, line.near_zero, line.grad_norm) for line in lines]

    check_like_cpu(device, cnn().train(), job)


@pytest.mark.parametrize("reduction", ["mean", "var", "max"])
def test_recorded_reductions(device, reduction):
    def job(model, here):
        with th.Recorder(model, "model.layers.0", reduction=reduction) as recorder:
            th.run_model(model, TEXTS, 2)
        return recorder.data

    check_like_cpu(device, llama(), job)


def test_training(device):
    x, y = torch.randn(6, 3, 8, 8).double().numpy(), np.arange(6) % 3

    def job(model, here):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        return th.run_batches(th.Runner(model, "cross_entropy", optimizer), x, y, 4, epochs=2)

    check_like_cpu(device, cnn(), job)


# Analyses with other options than the battery's. Arrays are float64, as R's are.

PICTURES = np.random.default_rng(0).normal(size=(5, 3, 8, 8))
PICTURE_JOBS = {
    "pooling": lambda m, x, here: th.extract_activations(m, x, pool="spatial_mean", batch_size=2),
    "pictures": lambda m, x, here: th.extract_activations(
        m, th.as_images(abs(np.sin(x)).transpose(0, 2, 3, 1))
    ),
    "an input on the device": lambda m, x, here: th.run_model(m, here(x.astype("f")), 2),
    "the predicted class": lambda m, x, here: th.layer_gradients(m, x),
    "versus": lambda m, x, here: th.layer_gradients(m, x, target=th.versus(0, 1)),
    "layercam": lambda m, x, here: th.grad_cam(m, x, "2", method="layercam"),
    "a named loss": lambda m, x, here: th.per_sample_grads(m, x, [here(1)] * 5, "cross_entropy"),
    "norms": lambda m, x, here: th.per_sample_norms(m, x, here([1] * 5), "cross_entropy"),
    "a baseline": lambda m, x, here: th.attribution(
        m, x, 0, "occlusion", baseline=here(-x.astype("f"))
    ),
    "occlusion": lambda m, x, here: th.attribution(m, x, 0, "occlusion", window=4),
    "a mean sweep": lambda m, x, here: scores(
        th.patch_sweep(m, x, 1, "0", None, "channel", "mean")
    ),
    "a patch sweep": lambda m, x, here: scores(th.patch_sweep(m, x, 1, "0", -x, "channel")),
    "target on the device": lambda m, x, here: th.layer_gradients(m, x, "0", here([0, 1, 2, 1, 0])),
    "one target on the device": lambda m, x, here: th.grad_cam(m, x, "2", here(1)),
    "versus on the device": lambda m, x, here: th.grad_cam(m, x, "2", th.versus(here(0), here(1))),
    "units on the device": lambda m, x, here: under(th.hook_ablate(m, "0", here([0, 2])), m, x),
    "a mean ablation": lambda m, x, here: under(th.hook_ablate(m, "0", [1], value="mean"), m, x),
    "a patch of doubles": lambda m, x, here: under(th.hook_patch(m, "4", x[:, :, 0, 0]), m, x),
    "a tensor of doubles": lambda m, x, here: th.run_model(m, torch.tensor(x)),
    "a loader of doubles": lambda m, x, here: th.run_model(m, DataLoader(torch.tensor(x), 2)),
    "an edit that gives a tensor of doubles": lambda m, x, here: under(
        th.hook_edit(m, "4", lambda value: torch.tensor(x[:, :, 0, 0])), m, x
    ),
    "an edit that gives doubles": lambda m, x, here: under(
        th.hook_edit(m, "0", lambda value: th.to_array(value).astype("d") ** 2), m, x
    ),
    "a pool that gives doubles": lambda m, x, here: th.extract_activations(
        m, x, "0", lambda value: th.to_array(value).astype("d").sum(1)
    ),
}
TEXT_JOBS = {
    "token pools": lambda m, x, here: th.extract_activations(m, x, "model.norm", "token_mean"),
    "positions on the device": lambda m, x, here: th.layer_gradients(
        m, x, "model.norm", here(ANSWER), positions=here([1, 2, 1])
    ),
    "edited positions on the device": lambda m, x, here: under(
        th.hook_steer(m, "model.norm", here([1.0] * 32), positions=here([1, 2])), m, x
    ),
    "the lens's positions on the device": lambda m, x, here: [
        line.probability for line in th.logit_lens(m, x, here([7, 8, 9]), positions=here([1, 2]))
    ],
    "heads": lambda m, x, here: scores(
        th.patch_sweep(m, x, 7, "**.self_attn:heads", None, "head", "mean")
    ),
    "integrated gradients": lambda m, x, here: th.attribution(m, x, ANSWER, steps=None),
    "rollout": lambda m, x, here: th.attention_rollout(th.attention_maps(m, x)),
    "rollout of hooked patterns": lambda m, x, here: rollout_of_hooks(m, x),
    "ids on the device": lambda m, x, here: th.attribution(m, here(ids_of(x[1])), ANSWER),
}


def scores(sweep):
    return [cell["score"] for cell in sweep]


def under(edit, model, x):
    with edit:
        output = th.run_model(model, x)
    return getattr(output, "logits", output)


def rollout_of_hooks(model, x):
    with th.hook_outputs(model, layers="**.self_attn:pattern") as hooks:
        th.run_model(model, x)
    return th.attention_rollout(th.activations(hooks))


@pytest.mark.parametrize("job", PICTURE_JOBS)
def test_a_job_on_pictures(device, job):
    check_like_cpu(device, cnn(), lambda model, here: PICTURE_JOBS[job](model, PICTURES, here))


@pytest.mark.parametrize("job", TEXT_JOBS)
def test_a_job_on_texts(device, job):
    check_like_cpu(device, llama(), lambda model, here: TEXT_JOBS[job](model, TEXTS, here))


@pytest.mark.parametrize("method", ["integrated_gradients", "gradient_x_input", "occlusion"])
def test_attribution_of_a_table_with_embeddings(device, method):
    def run(model, levels, numbers):
        return model.head(torch.cat([model.embed(levels).flatten(1), numbers], 1).tanh())

    model = Net(run, embed=nn.Embedding(3, 2), head=nn.Linear(6, 2))
    x = {"levels": torch.randint(3, (5, 2)), "numbers": PICTURES[:, 0, 0, :2]}
    check_like_cpu(device, model, lambda model, here: th.attribution(model, x, 1, method))


def test_recurrent_gradients(device):
    model = Net(lambda m, x: m.rnn(x)[0][:, -1], rnn=nn.RNN(8, 3, batch_first=True))

    def job(model, here):
        return th.per_sample_grads(model, PICTURES[:, 0], None, lambda output, _: output.sum())

    check_like_cpu(device, model, job)


def test_random_methods_repeat_and_leave_the_random_state(device):
    model, backend = cnn().to(device), torch.get_device_module(device)
    results = []
    for _ in range(2):
        th.set_seed(1)
        results.append(th.attribution(model, PICTURES, 0, "smoothgrad"))
    same(*results, **CLOSE)
    state = backend.get_rng_state()
    with pytest.warns(th.TorchhooksWarning, match="random even in eval mode"):
        th.run_model(Net(lambda m, x: F.dropout(m.cnn(x)), cnn=model), PICTURES)
    assert torch.equal(backend.get_rng_state(), state)


# Stores, snapshots and comparisons.


def test_a_store_begun_on_the_device_is_finished_on_the_cpu(device, tmp_path):
    model, pictures = cnn(), th.as_images(torch.rand(100, 8, 8, 3))
    expected = th.extract_activations(model, pictures)
    th.extract_activations(model.to(device), pictures, batch_size=7, path=tmp_path, shard=(0, 2))
    th.extract_activations(model.cpu(), pictures, path=tmp_path)
    torch.testing.assert_close(th.read_activations(tmp_path), expected, **CLOSE)


def test_results_on_the_device_are_stored_and_compared(device, tmp_path):
    x = torch.randn(30, 6)

    def job(model, here):
        values = {"a": here(x)}
        store = th.write_activations(values, tmp_path / here(0).device.type)
        top = th.top_rows(values, "a", units=here([1, 2]))
        probes = th.probe_layers(values, here(x[:, 0] + x[:, 1].sin()))
        numbers = [line.row for line in top], [line.score for line in probes]
        kept = th.read_activations(store, rows=here([3, 1]))
        return kept, th.compare_layers(values, here(x**2)), th.rdm(values), numbers

    check_like_cpu(device, nn.Identity(), job)


def test_snapshots_live_on_the_cpu_and_are_restored_to_the_device(device, tmp_path):
    model = cnn().to(device)
    before, snapshot = model[0].weight.tolist(), th.Snapshot(model)
    model[0].weight.data += 1
    snapshot.add(model)
    assert [change.layer for change in snapshot.diff(0, 1) if change.distance] == ["0"]
    snapshot.save_state(tmp_path)
    th.snapshot_load(tmp_path).restore(model, 0)
    assert (th.device(snapshot[0]).type, th.device(model)) == ("cpu", device)
    assert model[0].weight.tolist() == before
    th.Snapshot(doubles := cnn().double()).restore(model)
    same(model[0].weight.cpu(), doubles[0].weight)


def test_a_model_is_loaded_onto_the_device(device, tmp_path):
    llama().save_pretrained(tmp_path)
    assert th.device(th.load_model(tmp_path, device=device)) == device
    with pytest.raises(th.StateError, match="'gpu' is not available"):
        th.load_model(tmp_path, device="gpu")


def test_a_dictionary_is_fitted_on_the_device_as_on_the_cpu(device):
    def fitted(where):
        th.set_seed(0)
        return vars(th.fit_dictionary({"x": torch.randn(200, 6)}, "x", 12, 2, 8, where))

    found, expected = (fitted(where) | {"layer": None} for where in (device, "cpu"))
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-3)
