import errno
import json
import os
import socket

import numpy as np
import pyarrow.dataset
import pytest
import torch
from torch import nn

import torchhooks as th
from toys import FIXTURES, HERE, python, same
from workers import KILLED, extract, model_and_input


def files(path):
    return {file.name: file.read_bytes() for file in path.iterdir()}


def values(path):
    return {name: value.tolist() for name, value in th.read_activations(path).items()}


@pytest.fixture
def whole(tmp_path):
    return extract(tmp_path / "whole [é]")


def test_a_store_holds_what_the_model_computes(whole):
    model, x = model_and_input()
    same(th.read_activations(whole)["1.0"], model(x))
    table = pyarrow.dataset.dataset(whole).to_table().to_pydict()
    assert table[".row"] == list(range(1, 151))
    same(torch.tensor(table["0"]), model[0](x))


def test_reading_some_rows_touches_only_their_parts(whole):
    model, x = model_and_input()
    sorted(whole.glob("part-*"))[1].write_bytes(b"spoilt")
    found = th.read_activations(whole, "1.*", [149, 0, 0, 70])
    assert list(found) == ["1.0"]
    same(found["1.0"], model(x)[[149, 0, 0, 70]])
    with pytest.raises(th.TorchhooksError, match=r"part-0+33-0+64.parquet' is damaged"):
        th.read_activations(whole)


def test_a_flipped_byte_is_noticed(whole):
    part = sorted(whole.glob("part-*"))[0]
    content = bytearray(part.read_bytes())
    content[content.index(th.read_activations(whole)["0"][3].numpy().tobytes())] ^= 1
    part.write_bytes(content)
    with pytest.raises(th.TorchhooksError, match="damaged"):
        th.read_activations(whole, "0")
    assert len(th.read_activations(whole, "1.0")["1.0"]) == 150


@pytest.mark.parametrize(("function", "call"), [("link", 1), ("fsync", 2), ("replace", 4)])
def test_a_killed_run_resumes_to_the_same_store(tmp_path, whole, function, call):
    path = tmp_path / "killed"
    status = python(HERE / "workers.py", "killed_extraction", path, function, call).wait()
    assert status == KILLED
    finished = {file: file.stat().st_mtime_ns for file in path.glob("part-*")}
    if finished:
        with pytest.raises(th.TorchhooksError, match="rows 96-149 of 150 are missing"):
            th.read_activations(path)
        assert len(th.read_activations(path, rows=range(96))["0"]) == 96
    extract(path)
    assert values(path) == values(whole)
    assert files(path).keys() == files(whole).keys()
    assert all(file.stat().st_mtime_ns == time for file, time in finished.items())


def test_a_full_disk_leaves_whole_parts(tmp_path, whole, monkeypatch):
    room = iter(range(3))

    def fsync(descriptor):
        if next(room, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        with pytest.raises(th.TorchhooksError, match="No space left"):
            extract(tmp_path / "full")
    assert len(files(tmp_path / "full")) == 3
    assert files(extract(tmp_path / "full")) == files(whole)


def test_shards_with_any_batch_size_equal_one_run(tmp_path, whole):
    extract(tmp_path / "shared", shard=(1, 2), batch_size=5)
    with pytest.raises(th.TorchhooksError, match="rows 0-31, 64-95, 128-149 of 150"):
        th.read_activations(tmp_path / "shared")
    extract(tmp_path / "shared", shard=(0, 2))
    torch.testing.assert_close(th.read_activations(tmp_path / "shared"), th.read_activations(whole))


@pytest.mark.linux
def test_two_processes_under_torchrun_gather_and_share_a_store(tmp_path, whole, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", socket.if_nameindex()[0][1])  # loopback
    options = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    job = [HERE / "workers.py", "distributed", tmp_path / "shared"]
    assert python("-m", "torch.distributed.run", *options, *job).wait(timeout=120) == 0
    assert values(tmp_path / "shared") == values(whole)


def test_another_run_is_refused_and_changes_nothing(whole, tmp_path):
    model, x = model_and_input()
    before, layers = files(whole), ["0", "1.0"]
    other_x = x.clone()
    other_x[100, 0] += 1
    other_model = nn.Sequential(nn.Linear(3, 4), model[1])
    for args, cause in [
        ((other_model, x, layers), "another model"),
        ((model, other_x, layers), "another input"),
        ((model, x, "0"), "another set of layers"),
    ]:
        with pytest.raises(th.TorchhooksError, match=cause):
            th.extract_activations(*args, path=whole)
    with th.hook_ablate(model, "0", 1), pytest.raises(th.TorchhooksError, match="edits"):
        th.extract_activations(model, x, layers, path=whole)
    with pytest.raises(th.TorchhooksError, match="neither an empty folder"):
        extract(tmp_path)
    assert files(whole) == before


def test_unequal_sentences_and_names_survive(minilm, tmp_path):
    sentences = [" ".join(["word"] * (row // 9)) for row in range(40)]
    names = [f"é{row}" for row in range(40)]
    th.extract_activations(minilm, sentences, "embeddings", path=tmp_path, row_names=names)
    found = th.read_activations(tmp_path)
    expected = th.extract_activations(minilm, sentences, "embeddings")
    torch.testing.assert_close(found, expected, equal_nan=True)
    assert found.row_names == names


def test_written_arrays_come_back_exactly(tmp_path):
    arrays = {"a.b#1": np.random.default_rng(0).normal(size=(70, 2, 3)), "a.b#2": np.arange(70)}
    th.write_activations(arrays, tmp_path)
    found = th.read_activations(tmp_path, "a.b")
    assert all(np.array_equal(found[name], array) for name, array in arrays.items())


def test_format_1_opens_and_a_newer_one_is_refused(tmp_path):
    found = th.read_activations(FIXTURES / "store-v1")
    same(found["layer.1"], [[[1, 3], [5, 7]], [[2, 4], [6, torch.nan]]], equal_nan=True)
    assert found.row_names == ["a", "é"]
    manifest = json.loads((FIXTURES / "store-v1" / "_manifest.json").read_text())
    (tmp_path / "_manifest.json").write_text(json.dumps({**manifest, "version": 3}))
    with pytest.raises(th.TorchhooksError, match="update torchhooks"):
        th.read_activations(tmp_path)


def test_the_names_in_an_npz_file_are_not_taken_for_picture_files(tmp_path):
    np.savez(tmp_path / "x.npz", a=np.ones((2, 3)), b=np.zeros((2, 3)))
    with np.load(tmp_path / "x.npz") as arrays:
        assert th.read_activations(th.write_activations(arrays, tmp_path / "store")).files is None


def test_another_programs_manifest_is_refused(tmp_path):
    path = th.write_activations({"a": torch.ones(2, 3)}, tmp_path / "store")
    (manifest,) = path.glob("*.json")
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format": "other"}))
    with pytest.raises(th.StoreError, match="another program's"):
        th.read_activations(path)
