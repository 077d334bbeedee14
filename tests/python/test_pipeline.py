"""Work in the background changes no value, order or error. Events, not clocks, show overlap."""

import threading

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import torchhooks as th
from torchhooks.analyses.training import moments, statistics
from torchhooks.inputs import rowwise
from torchhooks.inputs.images import ImageSource
from torchhooks.store.folder import Store
from torchhooks.utils import background, transfers
from toys import Net, same


@pytest.fixture
def files(tmp_path):
    paths = [str(tmp_path / f"{level:03d}.png") for level in range(100)]
    for level, path in enumerate(paths):
        Image.fromarray(np.full((4, 4, 3), level, np.uint8)).save(path)
    return th.as_images(paths)


@pytest.fixture
def prepared(monkeypatch):
    """The rows so far, and a condition on them."""
    rows, changed, own = [], threading.Condition(), ImageSource._prepared_row

    def noting(self, row):
        with changed:
            rows.append(row)
            changed.notify_all()
        return own(self, row)

    monkeypatch.setattr(ImageSource, "_prepared_row", noting)
    return rows, changed


@pytest.fixture(autouse=True)
def leaves_no_thread():
    before = torch.get_num_threads()
    yield
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("torchhooks_")]
    with background.ThreadPoolExecutor(1) as new:
        assert torch.get_num_threads() == new.submit(torch.get_num_threads).result() == before


def brightness(on_batch=lambda first: None):
    def forward(model, x):
        levels = x.mean((1, 2, 3)) * 255
        if len(x) > 2:  # not a dry run
            on_batch(round(levels[0].item()))
        return model.out(levels[:, None])

    return Net(forward, out=nn.Identity())


@pytest.mark.parametrize("to_store", [False, True])
def test_the_next_batch_is_prepared_during_a_pass(files, prepared, tmp_path, to_store):
    rows, changed = prepared

    def on_batch(first):
        with changed:
            assert changed.wait_for(lambda: min(first + 31, 99) in rows, timeout=20)
            assert max(rows) < first + 16 + 32

    path = tmp_path / "s" if to_store else None
    found = th.extract_activations(brightness(on_batch), files, "out", batch_size=16, path=path)
    same((th.read_activations(path) if to_store else found)["out"][:, 0], range(100))
    assert all(rows.count(row) == 1 for row in range(2, 100))


def test_large_rows_are_not_held_ahead(files, prepared, monkeypatch):
    monkeypatch.setattr(background, "_AHEAD_BYTES", 3 * 4 * 48)

    def on_batch(first):
        assert max(prepared[0]) < first + 10 + 3

    same(th.run_model(brightness(on_batch), files, 10)[:, 0], range(100))


def test_a_damaged_file_stops_the_run_at_its_turn(files, tmp_path):
    for row in (70, 75):
        files.items[row].write_bytes(b"")
    seen = []
    with pytest.raises(th.InputError, match=r"070\.png"):
        th.extract_activations(brightness(seen.append), files, "out", path=tmp_path / "s")
    assert seen == [0, 32]
    same(th.read_activations(tmp_path / "s", rows=63)["out"], [[63]])


def test_a_part_is_written_during_the_next_pass_and_survives_an_interrupt(
    files, tmp_path, monkeypatch
):
    next_pass, write = threading.Event(), Store.write

    def late_write(self, *args):
        assert next_pass.wait(20)
        write(self, *args)

    def on_batch(first):
        if first:
            next_pass.set()
            raise KeyboardInterrupt

    monkeypatch.setattr(Store, "write", late_write)
    with pytest.raises(KeyboardInterrupt):
        th.extract_activations(brightness(on_batch), files, "out", path=tmp_path / "s")
    assert len(list((tmp_path / "s").glob("part-*"))) == 1


@pytest.mark.parametrize("failing", [0, 96])
def test_a_failed_write_is_raised(files, tmp_path, monkeypatch, failing):
    written = []

    def write(self, part, *args):
        if part.start == failing:
            raise OSError("The disk is full.")
        written.append(part.start)

    monkeypatch.setattr(Store, "write", write)
    with pytest.raises(OSError, match="disk is full"):
        th.extract_activations(brightness(), files, "out", path=tmp_path / "s")
    assert written == list(range(0, failing, 32))


@pytest.fixture
def slow_device(monkeypatch):
    """A stand-in for a GPU's events, whose copies are never done until somebody waits."""
    log = []

    class Event:
        def query(self):
            return False

        def synchronize(self):
            log.append("wait")

    monkeypatch.setattr(transfers, "_goes_by_itself", lambda tensor: True)
    monkeypatch.setattr(transfers, "_event_after_queued_work", lambda device: Event())
    return log


def test_a_batch_is_awaited_only_once_the_next_is_queued(files, slow_device):
    found = th.extract_activations(brightness(slow_device.append), files, "out")
    assert slow_device == [0, 32, "wait", 64, "wait", 96, "wait", "wait"]
    same(found["out"][:, 0], range(100))


def test_statistics_wait_for_no_copy_inside_a_hook(slow_device, monkeypatch):
    monkeypatch.setattr(statistics, "_MOST_LEFT_ON_DEVICE", 2)
    model, batches = nn.Sequential(nn.Linear(3, 4), nn.ReLU()), torch.randn(5, 8, 3)

    def run():
        with th.hook_stats(model, hist=True, grad=True) as stats:
            for x in batches:
                model(x).sum().backward()
        assert not slow_device
        return [(row.mean, row.sd, row.near_zero, row.grad_norm, *row.hist) for row in stats.rows()]

    expected = run()
    slow_device.clear()
    monkeypatch.setattr(moments, "_on_cpu", moments._on_device)
    np.testing.assert_allclose(run(), expected, atol=1e-6)
    assert slow_device


@pytest.mark.parametrize("kind", ["abs", "fastai"])
def test_a_devices_counts_equal_the_cpus(kind):
    x = torch.tensor([torch.nan, -torch.inf, torch.inf, -3, 0.05, -0.05, 0, 2, 3e38])
    near_zero = moments.NearZero(0.05, kind == "fastai")
    found = moments.finished(moments._on_device(x, near_zero).tolist(), len(x))
    assert found[2:] == moments._on_cpu(x, near_zero)[2:]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64, torch.bool])
@pytest.mark.parametrize("side", [1, 3, 700])
def test_prepared_rows_are_joined_whatever_their_type_and_strides(dtype, side):
    generator = torch.Generator().manual_seed(0)
    rows = tuple(
        torch.randint(2, (1, side, side, 3), generator=generator).to(dtype).permute(0, 3, 1, 2)
        for _ in range(3)
    )
    torch.testing.assert_close(rowwise._stacked(rows), torch.cat(rows), atol=0, rtol=0)
