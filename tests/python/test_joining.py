"""Which runs may join a store, and what becomes of unreadable files and of other writers."""

import errno
import json
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow.dataset
import pytest
import soundfile
import torch
from PIL import Image
from torch import nn

import torchhooks as th
from tiny import tiny
from torchhooks.utils import files
from toys import FIXTURES, same
from workers import extract


def contents(path):
    return {file.name: file.read_bytes() for file in path.iterdir()}


def wide(slope=0.01):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(16, 512), nn.LeakyReLU(slope), nn.Linear(512, 64))


X = torch.randn(64, 16, generator=torch.Generator().manual_seed(1))


def half(model, path, shard, x=X, **options):
    return th.extract_activations(model, x, "2", path=path, shard=(shard, 2), **options)


def as_version_1(path):
    """With the fields of the manifest that the two versions share, whose hashes are the same."""
    manifest = json.loads((path / "_manifest.json").read_text())
    for field in ("precision", "device"):
        del manifest[field]
    for field in ("set of edits", "preparation"):
        del manifest["identity"][field]
    (path / "_manifest.json").write_text(json.dumps(manifest | {"version": 1, "check": [1.0]}))


@pytest.mark.parametrize("stored", ["a part", "the manifest alone", "version 1"])
def test_a_run_that_gives_other_values_is_refused(tmp_path, stored):
    half(wide(), tmp_path, 0)
    if stored == "version 1":
        as_version_1(tmp_path)
    elif stored == "the manifest alone":
        next(tmp_path.glob("part-*")).unlink()
    before, model = contents(tmp_path), wide()
    live = int(model[0](X[:2]).amin(0).argmax())
    with th.hook_ablate(model, "1", live), pytest.raises(th.StoreError, match="edits"):
        half(model, tmp_path, 1)
    with pytest.raises(th.StoreError, match="setting of a layer"):
        half(wide(0.02), tmp_path, 1)
    assert contents(tmp_path) == before
    for shard in (1, 0):
        half(model, tmp_path, shard, batch_size=5)
    same(th.read_activations(tmp_path)["2"], model(X))


EDITS = {
    "units": lambda m, n: th.hook_ablate(m, "1", n),
    "value": lambda m, n: th.hook_ablate(m, "1", 0, value=n * 1e-9),
    "layer": lambda m, n: th.hook_ablate(m, str(n), 0, value="mean"),
    "patch": lambda m, n: th.hook_patch(m, "1", torch.full((1, 512), n * 1e-9)),
    "function": lambda m, n: th.hook_edit(m, "1", lambda value: value * (1 + n / 100)),
}


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_the_same_edit_resumes_and_another_does_not(tmp_path, edit):
    model = wide()
    with edit(model, 0):
        half(model, tmp_path, 0)
    with edit(model, 1), pytest.raises(th.StoreError, match="edits"):
        half(model, tmp_path, 1)
    with edit(model, 0):
        half(model, tmp_path, 1)
        same(th.read_activations(tmp_path)["2"], th.extract_activations(model, X, "2")["2"])


def test_a_store_begun_in_another_precision_names_it(tmp_path):
    texts, model = ["w1 w2"] * 40, tiny("llama")
    halved = tiny("llama").bfloat16()
    model.load_state_dict(halved.state_dict())
    halved.rotary_emb = model.rotary_emb  # as from_pretrained leaves it
    th.extract_activations(halved, texts, "norm", path=tmp_path, shard=(0, 2))
    for change in (lambda path: None, as_version_1):
        change(tmp_path)
        with pytest.raises(th.StoreError, match='dtype = "bfloat16"'):
            th.extract_activations(model, texts, "norm", path=tmp_path)
    th.extract_activations(halved, texts, "norm", path=tmp_path)
    assert len(th.read_activations(tmp_path)["norm"]) == 40


@pytest.fixture
def pictures(tmp_path):
    (tmp_path / "in").mkdir()
    noise = np.random.default_rng(0).integers(0, 255, (70, 12, 12, 3), dtype=np.uint8)
    for row, pixels in enumerate(noise):
        Image.fromarray(pixels).save(tmp_path / "in" / f"{row:02d}.png")
    model = nn.Sequential(nn.Conv2d(3, 2, 12), nn.Flatten())
    expected = model(torch.tensor(noise).permute(0, 3, 1, 2) / 255)
    return model, sorted((tmp_path / "in").iterdir()), expected


def spoil(path):
    """Returns what mends it."""
    whole = path.read_bytes()
    path.write_bytes(whole[:99])
    return lambda: path.write_bytes(whole)


def written(path):
    return {file.name: file.stat().st_mtime_ns for file in sorted(path.glob("part-*"))}


def test_a_mended_file_costs_only_its_own_part(pictures, tmp_path):
    (model, paths, expected), store = pictures, tmp_path / "store"
    mend, x = spoil(paths[68]), th.as_images(paths)
    with pytest.raises(th.InputError, match=r"68\.png"):
        th.extract_activations(model, x, "1", path=store)
    before = written(store)
    mend()
    th.extract_activations(model, x, "1", path=store)
    assert len(before) == 2 and before.items() < written(store).items()
    same(th.read_activations(store)["1"], expected)

    for other in (th.as_images(paths, mean=0.01), th.as_images(paths, 12, 0.9)):
        with pytest.raises(th.StoreError, match="another preparation"):
            th.extract_activations(model, other, "1", path=store)
    th.extract_activations(model, th.as_images(paths, mean=0, sd=1), "1", path=store)
    shutil.copy(paths[5], paths[0])
    with pytest.raises(th.StoreError, match=r"another input: rows 0-31.*delete 'part-0+1-"):
        th.extract_activations(model, x, "1", path=store)
    (store / next(iter(before))).unlink()
    th.extract_activations(model, x, "1", path=store)
    same(th.read_activations(store)["1"][0], expected[5])


@pytest.mark.parametrize("bad", [[0, 1, 40], [3], list(range(32, 64))])
def test_unreadable_files_are_skipped_and_later_filled_in(pictures, tmp_path, bad):
    (model, paths, whole), store = pictures, tmp_path / "store"
    mends, x = [spoil(paths[row]) for row in bad], th.as_images(paths)
    paths[bad[-1]].unlink()
    expected = whole.detach().index_fill(0, torch.tensor(bad), torch.nan)
    for path in (None, store, store):
        with pytest.warns(th.TorchhooksWarning, match=f"{len(bad)} of 70 rows") as caught:
            found = th.extract_activations(model, x, "1", batch_size=7, path=path, on_error="skip")
        found = th.read_activations(store) if path else found
        same(found["1"], expected, equal_nan=True)
        assert len(caught) == 1 and list(found.skipped) == bad and len(found.row_names) == 70
        assert paths[bad[0]].name in found.skipped[bad[0]]
    assert th.read_activations(store, rows=[69, bad[0]]).skipped.keys() == {1}
    assert pyarrow.dataset.dataset(store).to_table()[".error"].null_count == 70 - len(bad)
    before = written(store)
    for mend in mends:
        mend()
    th.extract_activations(model, x, "1", path=store)
    same(th.read_activations(store)["1"], whole)
    assert th.read_activations(store).skipped is None
    assert len(before.items() & written(store).items()) == 3 - len({row // 32 for row in bad})


def test_skipping_needs_one_readable_row_and_covers_sounds(tmp_path):
    paths = [tmp_path / name for name in ("a.wav", "b.wav")]
    paths[0].write_text("no sound")
    model, x = nn.Conv1d(1, 1, 2), th.as_sounds(paths, 8000)
    with pytest.raises(th.InputError, match="1 of 2 sound files do not exist"):
        th.extract_activations(model, x, "(model)", on_error="skip")
    soundfile.write(paths[1], np.zeros(3), 8000)
    with pytest.warns(th.TorchhooksWarning, match=r"a\.wav"):
        found = th.extract_activations(model, x, "(model)", "flatten", on_error="skip")
    same(found["(model)"], [[torch.nan] * 2, [model.bias.item()] * 2], equal_nan=True)


def test_a_learner_reads_folders_and_skips_too(pictures, tmp_path):
    from fastai.vision.all import ImageDataLoaders, Learner, MSELossFlat, Normalize, Resize

    model, paths, _ = pictures
    normalise = Normalize.from_stats([0.5] * 3, [0.25] * 3)
    options = {"item_tfms": Resize(12), "batch_tfms": normalise, "bs": 8, "num_workers": 0}
    loaders = ImageDataLoaders.from_lists(tmp_path, paths, list("ab" * 35), **options)
    learner = Learner(loaders, model, MSELossFlat())
    expected = torch.cat([model(batch[0]) for batch in loaders.test_dl(paths)]).as_subclass(
        torch.Tensor
    )
    pixels = th.as_images([Image.open(path) for path in paths])
    for x in (paths, paths[0].parent, th.as_images(paths, crop=False), pixels):
        same(th.extract_activations(learner, x, "1")["1"], expected)
    mend = spoil(paths[0])
    with pytest.warns(th.TorchhooksWarning, match=r"00\.png"):
        th.extract_activations(learner, paths, "1", path=tmp_path / "store", on_error="skip")
    mend()
    th.extract_activations(learner, paths, "1", path=tmp_path / "store")
    same(th.read_activations(tmp_path / "store")["1"], expected)


@pytest.fixture(params=["links and locks", "neither"])
def file_system(request, monkeypatch):
    def refuse(*args):
        raise OSError(errno.EPERM, "Operation not permitted")

    if request.param == "neither":
        monkeypatch.setattr(os, "link", refuse)
        monkeypatch.setattr(files, "_lock", refuse)


def test_a_writer_survives_another_one_finishing_first(tmp_path, monkeypatch, file_system):
    real, turns = os.fsync, iter(range(99))

    def fsync(descriptor):
        if next(turns) == 1:  # with the first part's draft open
            extract(tmp_path / "both")
        real(descriptor)

    monkeypatch.setattr(os, "fsync", fsync)
    assert contents(extract(tmp_path / "both")) == contents(extract(tmp_path / "alone"))


def test_one_name_goes_to_one_writer(tmp_path, file_system):
    start = threading.Barrier(8)

    def write(number):
        def content(file):
            file.write(bytes([number]))
            start.wait()

        try:
            files.write_whole(tmp_path / "name", content, overwrite=False)
        except FileExistsError:
            return []
        return [number]

    with ThreadPoolExecutor(8) as pool:
        winners = [number for won in pool.map(write, range(8)) for number in won]
    assert contents(tmp_path) == {"name": bytes(winners)}


def test_snapshots_need_no_hard_links(tmp_path, file_system):
    for _ in range(2):
        th.Snapshot(wide()).save_state(tmp_path)
    assert len(th.snapshot_load(tmp_path)) == len(contents(tmp_path)) == 2


def ramp_model():
    model = nn.Sequential(nn.Flatten(), nn.Linear(12, 1, bias=False))
    nn.init.ones_(model[1].weight)
    return model


def ramp_files(folder):
    for row in range(40):
        Image.new("RGB", (2, 2), (row, row, row)).save(folder / f"{row:02d}.ppm")


def test_format_2_opens_and_resumes(tmp_path):
    store = shutil.copytree(FIXTURES / "store-v2", tmp_path / "store")
    expected = torch.arange(40.0)[:, None] * 12 / 255
    found = th.read_activations(store, rows=range(4))
    same(found["1"][:3], expected[:3])
    assert found["1"][3].isnan().all() and "03.ppm" in found.skipped[3]
    ramp_files(tmp_path)
    th.extract_activations(ramp_model(), th.as_images(tmp_path), "1", path=store)
    same(th.read_activations(store)["1"], expected)
