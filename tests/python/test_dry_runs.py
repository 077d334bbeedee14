"""Dry runs leave no trace, and runs on several threads keep their own rows."""

import gc
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn

import torchhooks as th
from tiny import tiny
from toys import Net, fingerprint, linear, rows, same


def by_closure():
    """No copy of it can run: its `forward` reaches the original's layers."""
    model = Net(lambda _, x: model.norm(model.f(x)), f=nn.Linear(3, 3), norm=nn.BatchNorm1d(3))
    return model


@pytest.mark.parametrize(
    ("look", "expected"),
    [
        (lambda m: [(r.layer, r.call) for r in th.layer_info(m)][1:], [("f", 1), ("norm", 1)]),
        (lambda m: th.count_macs(m, torch.arange(12.0).view(4, 3)), 36),
        (lambda m: th.model_sizes(m).as_dict(), {"f": (1, 3), "norm": (1, 3)}),
        (th.num_features_model, 3),
    ],
)
def test_a_forward_that_is_a_closure(look, expected):
    model = by_closure()
    with th.Recorder(model, "f") as recorder:
        before = fingerprint(model)
        assert look(model) == expected
        assert (fingerprint(model), recorder.samples) == (before, {"f": 0})


def test_a_closures_hooks_see_the_real_rows_alone():
    model, x = by_closure(), torch.randn(20, 3)
    with th.Recorder(model, "norm") as recorder:
        found = th.extract_activations(model, x, "norm", batch_size=7)
    assert (recorder.samples, th.axes(found)) == ({"norm": 20}, {"norm": ("row", "feature")})
    same(found["norm"], model.eval()(x))


def test_what_dry_run_found_does_not_keep_the_model_alive():
    model = tiny("bert")
    th.extract_activations(model, ["w1", "w2 w3"], "encoder")
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None


def slow():
    return Net(lambda m, x: (time.sleep(0.002), m.f(x))[1], f=linear([[2]]))


def test_threads_that_run_one_model_get_their_own_rows():
    model, inputs = slow(), [rows(*range(start, start + 12)) for start in (0, 100, 200)]
    with ThreadPoolExecutor(3) as pool:
        found = list(
            pool.map(lambda x: th.extract_activations(model, x, "f", batch_size=2), inputs)
        )
    for own, x in zip(found, inputs, strict=True):
        same(own["f"], x * 2)
    assert model.training


def test_a_direct_call_on_another_thread_stays_out_of_an_extraction():
    def meddle(batch):
        thread = threading.Thread(target=model, args=(rows(-1, -1),))
        thread.start(), thread.join()
        return batch

    model, x = slow(), rows(1, 2, 3, 4)
    same(th.extract_activations(model, x, "f", meddle, 2)["f"], x * 2)


def test_one_dry_run_tells_ids_from_measurements():
    runs = []

    def run(m, a, b, ids, c):
        runs.append(1)
        steps = m.rnn(c[..., None])[0][:, -1]
        return a.mean(1, keepdim=True) + m.f(b[:, :1] + 1) + m.embed(ids[:, 0] + 1) + steps

    parts = {"f": linear([[2]]), "embed": nn.Embedding(5, 1), "rnn": nn.GRU(1, 1, batch_first=True)}
    model, x = Net(run, **parts), torch.tensor([[1.0, 2], [3, 0]])
    found = th.run_model(model, [x.numpy() for _ in range(4)])
    assert len(runs) == 2
    same(found, model(x, x, x.long(), x))


def test_blank_first_rows_do_not_hide_that_the_layout_matters():
    def run(m, x):
        seen = (
            x.as_strided(x.shape, (48, 16, 4, 1))
            if by_strides
            else torch.from_numpy(
                np.frombuffer(bytes(x.untyped_storage()), np.float32).copy()
            ).view(x.shape)
        )
        return m.conv(seen)

    x = torch.randn(64, 3, 4, 4)
    x[:2] = 0
    for by_strides in (True, False):  # noqa: B007
        model = Net(run, conv=nn.Conv2d(3, 2, 2))
        same(th.extract_activations(model, x.numpy(), "conv")["conv"], model.conv(x))


@pytest.mark.parametrize(
    "job",
    [
        lambda m, x: th.run_model(m, x, 10, max_bytes=1e5),
        lambda m, x: th.layer_gradients(m, x, "0", batch_size=10, max_bytes=1e5),
        lambda m, x: th.grad_cam(m, x, "0", batch_size=10, max_bytes=1e4),
    ],
)
def test_a_result_that_is_too_large_is_refused_after_the_first_batch(job):
    model = nn.Sequential(nn.Conv2d(1, 9, 1), nn.Flatten())
    with th.Recorder(model, "0") as seen, pytest.raises(th.SizeError, match="max_bytes"):
        job(model, torch.ones(100, 1, 8, 8))
    assert seen.samples == {"0": 10}


def test_a_home_made_model_keeps_an_argument_that_transformers_could_do_without():
    def run(model, input_ids, cache_position):
        return model.embed(input_ids) + model.embed(cache_position)

    x = {"input_ids": torch.ones(2, 3).long(), "cache_position": torch.ones(2, 3).long()}
    assert [op.op for op in th.find_ops(Net(run, embed=nn.Embedding(3, 2)), x)][-1] == "add"
