"""Sizes, depths and devices that cannot be had, and files that cannot be trusted."""

import os
import pickle
import zipfile

import numpy as np
import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import torchhooks as th
from torchhooks.analyses.training.moments import NearZero, _counts, moments
from torchhooks.state import files as snapshot_files
from torchhooks.utils import memory
from torchhooks.utils.private import OperatorMode
from torchhooks.utils.rows import join_rows
from toys import same


@pytest.mark.parametrize("batch_size", [64, None])
@pytest.mark.parametrize("job", [th.run_model, th.layer_gradients])
def test_a_huge_result_is_refused_before_a_second_batch(job, batch_size):
    model, seen = nn.Sequential(nn.Linear(2, 100_000)), []
    model.register_forward_pre_hook(lambda _, args: seen.append(len(args[0])))
    with pytest.raises(th.SizeError, match="80 GB"):
        job(model, torch.zeros(200_000, 2), batch_size=batch_size)
    assert seen == ([64] if batch_size else [])


def test_every_gathering_function_obeys_the_limit():
    model, x = nn.Sequential(nn.Conv2d(1, 2, 1), nn.Flatten()), torch.ones(99, 1, 2, 2)
    y = torch.zeros(99)
    for job, args in {
        th.run_model: (),
        th.model_input: (),
        th.extract_activations: (),
        th.layer_gradients: (),
        th.grad_cam: ("0",),
        th.attribution: (),
        th.per_sample_grads: (y, "cross_entropy"),
        th.per_sample_norms: (y, "cross_entropy"),
    }.items():
        with pytest.raises(th.SizeError, match="max_bytes"):
            job(model, x, *args, max_bytes=500)


def test_a_pass_that_runs_out_of_memory_blames_no_layer():
    model = nn.Sequential(nn.Upsample(scale_factor=2**24), nn.AdaptiveAvgPool2d(1))
    with pytest.raises(th.SizeError, match="smaller `batch_size`"):
        th.run_model(model, torch.zeros(1, 1, 2, 2))


@pytest.mark.parametrize(
    ("group", "file"),
    [
        ("0::/", "memory.max"),
        ("0::/jobs/7/step", "jobs/7/memory.max"),
        ("3:cpu:/\n2:memory:/docker/a", "memory/memory.limit_in_bytes"),
    ],
)
@pytest.mark.linux
def test_a_containers_limit_is_seen(tmp_path, group, file):
    texts = {"proc/self/cgroup": group, "sys/fs/cgroup/jobs/memory.max": "max"}
    for name, text in (texts | {f"sys/fs/cgroup/{file}": "4000\n"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert memory.total_memory(tmp_path) == 4000


def test_the_machines_memory_is_what_psutil_finds(tmp_path):
    assert memory.total_memory(tmp_path) == pytest.approx(psutil.virtual_memory().total, rel=0.01)


def nested(value, wrap):
    for _ in range(2000):
        value = wrap(value)
    return value


class Deep(nn.Module):
    def forward(self, x):
        return nested(x, lambda value: [value])


def test_deep_nesting_is_refused_by_name():
    x, tower = torch.zeros(4, 2), nested(nn.Identity(), nn.Sequential)
    for attempt in (
        *(lambda job=job: job(tower) for job in (th.Snapshot, th.hook_outputs, th.layer_info)),
        lambda: th.run_model(tower, x),
        lambda: th.run_model(Deep(), x, batch_size=2),
        lambda: th.run_model(nn.Identity(), Deep()(x)),
        lambda: th.run_model(nn.Identity(), Deep()(1.0)),
    ):
        with pytest.raises(th.TorchhooksError, match="nested more than"):
            attempt()


def test_names_must_fit_the_rows(tmp_path):
    for attempt in (
        lambda: th.write_activations({"a": np.zeros(3)}, tmp_path, ["one"]),
        lambda: th.run_model(nn.Identity(), np.zeros(3), row_names=["one"]),
    ):
        with pytest.raises(th.TorchhooksError, match="3 rows, but there are 1 names"):
            attempt()


class NoDoubles(OperatorMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and result.is_meta and result.dtype == torch.float64:
            raise TypeError("This device has no float64.")
        return result


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
def test_a_device_without_float64_is_never_asked_for_it(monkeypatch, dtype):
    """The meta device stands in for Apple's."""
    monkeypatch.setattr("torchhooks.utils.rows.WITHOUT_FLOAT64", ("meta",))
    rows = [torch.zeros(1, size, dtype=dtype, device="meta") for size in (2, 3)]
    model = nn.Identity()
    with NoDoubles(), th.hook_ablate(model, "(model)", [0, 1], value=np.array([1.0, 2.0])):
        assert moments(rows[0], NearZero(0.05, False)).dtype == torch.float32
        assert join_rows(rows).dtype == torch.float32
        assert model(rows[1]).dtype == dtype


def test_apples_random_state_is_restored(monkeypatch):
    state = [0]
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.mps, "get_rng_state", lambda: torch.tensor(state[-1]))
    monkeypatch.setattr(torch.mps, "set_rng_state", lambda to: state.append(int(to)))
    model = nn.Identity()
    model.register_forward_hook(lambda *_: state.append(7))
    th.run_model(model, torch.zeros(1))
    assert 7 in state and state[-1] == 0


@given(st.lists(st.floats(-1, 11, width=32) | st.just(10.0) | st.just(torch.inf), min_size=1))
def test_deterministic_histograms_need_no_histc(numbers):
    values = torch.tensor(numbers)
    expected = np.histogram(np.array(numbers), np.arange(41) / 4)[0]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
        patch.delattr(torch, "histc")
        patch.setattr(torch.Tensor, "histc", None)
        same(_counts(values, 40, 10), expected)


@pytest.mark.linux
def test_a_loader_keeps_its_way_of_starting_workers(monkeypatch):
    loader = DataLoader(
        TensorDataset(torch.ones(4, 1)), 2, num_workers=1, multiprocessing_context="fork"
    )
    contexts, real = [], DataLoader.__iter__

    def watched(self):
        contexts.append(self.multiprocessing_context)
        return real(self)

    monkeypatch.setattr(DataLoader, "__iter__", watched)
    same(th.run_model(nn.Identity(), loader), torch.ones(4, 1))
    assert contexts == [loader.multiprocessing_context]


@pytest.fixture
def old_torch(monkeypatch):
    monkeypatch.setattr(snapshot_files, "_HAS_SAFE_LOADER", False)
    monkeypatch.setattr(torch, "load", None)


def test_an_untrusted_state_opens_without_torchs_unpickler(tmp_path, old_torch):
    model = nn.Sequential(nn.Linear(3, 2).bfloat16(), nn.BatchNorm1d(2))
    model.register_buffer("view", torch.arange(12).view(3, 4).T[1:])
    model.register_buffer("empty", torch.zeros(0, 2, dtype=torch.bool))
    th.Snapshot(model).save_state(tmp_path)
    state = th.snapshot_load(tmp_path)[0]
    torch.testing.assert_close(state, model.state_dict(), atol=0, rtol=0)
    assert state._metadata == model.state_dict()._metadata


class Runs:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("record", ["data.pkl", "data/0"])
def test_a_forged_state_is_refused(tmp_path, old_torch, record):
    file = th.Snapshot(nn.Linear(9, 9)).save_state(tmp_path)[0]
    with zipfile.ZipFile(file) as archive:
        records = {name: archive.read(name) for name in archive.namelist()}
    forged = pickle.dumps(Runs(tmp_path / "ran")) if record == "data.pkl" else bytes(4)
    with zipfile.ZipFile(file, "w") as archive:
        for name, data in records.items():
            archive.writestr(name, forged if name.endswith(record) else data)
    with pytest.raises(th.StoreError, match=r"needs `trust`|out of bounds"):
        th.snapshot_load(tmp_path)
    assert not (tmp_path / "ran").exists()
