import os
import re
import threading
from contextlib import contextmanager

import pytest
import torch
from torch import nn

import torchhooks as th
from toys import FIXTURES, HERE, hook_count, linear, python, rows, same
from workers import KILLED


def weights(snapshot):
    states = (item if isinstance(item, dict) else item.state_dict() for item in snapshot)
    return [state["weight"].item() for state in states]


@pytest.fixture
def three():
    snapshot = th.Snapshot(linear([[1]]))
    snapshot += linear([[2]])
    return snapshot.add(linear([[3]]), "best: <é/..>")


def test_a_snapshot_is_independent_and_restores_in_place():
    layer = linear([[1]])
    snapshot, parameter = th.Snapshot(layer), layer.weight
    layer.weight.data += 4
    snapshot.add(layer)
    assert snapshot.diff() == [("weight", "(model)", 1, 1, 4, 4, 4)]
    snapshot.restore(layer, 0)
    assert (layer.weight.item(), layer.weight is parameter) == (1, True)
    layer.weight.data += 1
    assert weights(snapshot) == [1, 5]


def test_it_is_a_collection(three):
    assert weights(three + linear([[4]])) == [1, 2, 3, 4]
    assert weights([three[-1], three["best: <é/..>"], *three[:1], three.pop(1)]) == [3, 3, 1, 2]
    assert len(three) == 2
    with pytest.raises(IndexError):
        three[2]


def test_awkward_models_are_copied_without_outside_hooks():
    model = nn.Sequential(nn.utils.weight_norm(nn.Linear(1, 2)), nn.GRU(2, 2))
    model.lock, model.cache = threading.Lock(), [model[0](rows(1))]
    expected = model(rows(3))[0]
    model[1].register_forward_hook(lambda *_: pytest.fail("copied"))
    with th.hook_outputs(model):
        twin = th.Snapshot(model)[0]
    for parameter in model.parameters():
        parameter.data.zero_()
    same(twin(rows(3))[0], expected)
    assert hook_count(twin) == 1  # weight norm's own


def test_a_transformer_keeps_its_ties_and_can_be_saved_whole(tmp_path):
    import transformers

    config = transformers.GPT2Config(n_embd=8, n_layer=1, n_head=1, vocab_size=9)
    model, ids = transformers.GPT2LMHeadModel(config).eval(), torch.tensor([[1, 2]])
    expected = model(ids, output_hidden_states=True).hidden_states
    th.Snapshot(model).save(tmp_path)
    twin = th.snapshot_load(tmp_path, trust=True)[0]
    assert twin.lm_head.weight is twin.transformer.wte.weight
    torch.testing.assert_close(twin(ids, output_hidden_states=True).hidden_states, expected)


def test_wrappers_do_not_matter_to_a_restore():
    inner = nn.BatchNorm1d(1)
    wrapped = nn.DataParallel(nn.Sequential(torch.compile(inner, backend="eager"))).cpu()
    snapshot = th.Snapshot(wrapped)
    inner(rows(4, 6))
    snapshot.restore(wrapped)
    snapshot.restore(nn.Sequential(nn.BatchNorm1d(1)))
    assert (inner.running_mean.item(), inner.num_batches_tracked.item()) == (0, 0)


def test_a_restore_that_does_not_fit_changes_nothing():
    model = nn.Sequential(linear([[7]]), nn.Linear(1, 2))
    with pytest.raises(th.TorchhooksError, match=r"lacks '1.bias'.*'1.weight' is 1x1 .* 2x1"):
        th.Snapshot(nn.Sequential(linear([[1]]), linear([[1]]))).restore(model)
    assert model[0].weight.item() == 7


def test_states_round_trip_and_open_with_plain_torch(three, tmp_path):
    later, earlier = three.save_state(tmp_path, indices=[-1]), three.save_state(tmp_path)
    assert len({*later, *earlier}) == len(os.listdir(tmp_path)) == 4
    assert re.fullmatch(r"module_state_2_\d{8}T\d{12}Z\.pt", later[0].name)
    linear([[0]]).load_state_dict(torch.load(later[0], weights_only=True))
    loaded = th.snapshot_load(tmp_path)
    assert (weights(loaded), loaded.rows()) == ([1, 2, 3], three.rows())


def test_order_survives_saving_in_instalments(tmp_path):
    snapshot = th.Snapshot()
    for value in range(12):
        snapshot.add(linear([[value]])).save_state(tmp_path, remove=True)
    assert (len(snapshot), weights(th.snapshot_load(tmp_path))) == (0, list(range(12)))


def test_whole_models_need_trust(three, tmp_path):
    assert three.save(tmp_path)[0].name.startswith("module_0_")
    with pytest.raises(th.TorchhooksError, match="trust"):
        th.snapshot_load(tmp_path)
    same(th.snapshot_load(tmp_path, trust=True)[1](rows(5)), [[10]])


@pytest.mark.parametrize("damage", [lambda b: b[:200], lambda b: b.replace(b"\0\0\0@", b"\0\0\1@")])
def test_a_damaged_file_is_named_and_the_others_load(three, tmp_path, damage):
    file = three.save_state(tmp_path)[1]
    file.write_bytes(damage(file.read_bytes()))
    with pytest.warns(th.TorchhooksWarning, match=file.name):
        assert weights(th.snapshot_load(tmp_path)) == [1, 3]


@contextmanager
def room_for(size):
    """The system itself refuses longer files, as it does when the disk is full."""
    import resource

    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.linux
def test_running_out_of_space_loses_nothing(tmp_path):
    snapshot = th.Snapshot(linear([[1]]), nn.Linear(1000, 1000), linear([[3]]))
    with pytest.raises(th.TorchhooksError, match="Could not write"), room_for(100_000):
        snapshot.save_state(tmp_path, remove=True)
    assert (len(snapshot), len(os.listdir(tmp_path))) == (2, 1)
    assert weights(th.snapshot_load(tmp_path)) == [1]


def test_a_folder_that_cannot_be_written_loses_nothing(three, tmp_path, monkeypatch):
    def refuse(*args):
        raise PermissionError("Permission denied")

    (tmp_path / "file").touch()
    monkeypatch.setattr("torchhooks.utils.files._PAUSE", 0)
    for function in ("link", "replace"):  # the superuser is never refused for real
        monkeypatch.setattr(os, function, refuse)
    for folder in (tmp_path, tmp_path / "file", tmp_path / "file" / "below"):
        with pytest.raises(th.TorchhooksError, match="Could not write"):
            three.save_state(folder, remove=True)
    assert (weights(three), os.listdir(tmp_path)) == ([1, 2, 3], ["file"])


def test_a_kill_during_a_save_leaves_only_whole_files(tmp_path):
    assert python(HERE / "workers.py", "killed_save", tmp_path).wait() == KILLED
    assert weights(th.snapshot_load(tmp_path)) == [1]
    assert len(list(tmp_path.glob(".*.tmp"))) == 1
    th.Snapshot(linear([[3]])).save_state(tmp_path)
    assert not list(tmp_path.glob(".*"))


def test_format_1_opens():
    snapshot = th.snapshot_load(FIXTURES / "snapshot-v1", trust=True)
    assert [row.label for row in snapshot.rows()] == ["state é", "frozen", "holds hooks"]
    assert snapshot[0]["weight"].tolist() == [[1]]
    assert not snapshot[1].train().training
    snapshot[2](rows(-1, 2))
    same(snapshot[2].held.stored["0"], rows(0, 2))


def test_format_1_with_every_kind_of_held_watcher_opens():
    model = th.snapshot_load(FIXTURES / "snapshot-v1-watchers", trust=True)[0]
    model(rows(-1, 3).requires_grad_()).sum().backward()
    same(model.hook.stored, rows(0, 3))
    same(th.activations(model.gradients)["0"], rows(1, 1))
    same(model.recorder.data["0"], [1.5])
    assert [(row.mean, row.near_zero, sum(row.hist)) for row in model.stats.rows()] == [
        (1.5, 0.5, 2)
    ]
