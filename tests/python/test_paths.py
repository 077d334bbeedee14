"""Paths, names and shared files, where systems differ. `make check-windows` runs these too."""

import os
import subprocess
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import soundfile
import timm
import torch
from PIL import Image
from torch import nn

import torchhooks as th
from torchhooks.utils import files
from toys import HERE, linear, python, same
from workers import extract, model_and_input

FOLDERS = {
    "not ASCII": Path("Müller’s données", "模型 🙂"),  # noqa: RUF001
    "with signs": Path("run#2 [a] 50%25; b=c&d"),
    "long": Path(*["a folder of thirty characters_"] * 10),
}


@pytest.fixture(params=FOLDERS)
def folder(request, tmp_path):
    """A folder that is still to be made, as text with this system's own separators."""
    return str(tmp_path / FOLDERS[request.param])


# Wine cannot resolve a long path. On Windows, reading from one needs the system's setting for them.
folder_to_read = pytest.mark.parametrize(
    "folder", [*FOLDERS][: -1 if sys.platform == "win32" else None], indirect=True
)


def check_whole(store):
    model, x = model_and_input()
    same(th.read_activations(store)["1.0"], model(x))


def test_a_store_is_written_resumed_and_read(folder):
    extract(folder, shard=(0, 2))
    returned = extract(folder.replace(os.sep, "/") + "/")  # as R writes it on any system
    for path in (folder, returned, str(returned)):
        check_whole(path)


def test_snapshots_are_saved_and_loaded(folder):
    snapshot = th.Snapshot()
    snapshot.add(linear([[2]]), label='con: "a"?')
    snapshot.save_state(folder)
    snapshot.save(folder)
    (row,) = (loaded := th.snapshot_load(folder, trust=True)).rows()
    assert (row.label, loaded[0].weight.item()) == ('con: "a"?', 2)


@folder_to_read
def test_pictures_and_sounds_are_read_and_named_alike_everywhere(folder):
    os.makedirs(inner := Path(folder, "é"))
    Image.new("RGB", (2, 2), (255, 0, 0)).save(inner / "猫.png")
    with open(inner / "猫.wav", "wb") as file:
        soundfile.write(file, np.full(8, 0.5), 8000, format="wav")
    pictures, sounds = th.as_images(folder + os.sep), th.as_sounds(folder, rate=8000)
    assert (pictures.names, sounds.names) == (["é/猫.png"], ["é/猫.wav"])
    assert th.as_images([folder + os.sep, inner]).names[0] == f"{folder}/é/猫.png"
    same(th.run_model(nn.Identity(), pictures)[0, :, 0, 0], [1, 0, 0])
    same(th.run_model(nn.Identity(), sounds).flatten(), [0.5] * 8)


@folder_to_read
@pytest.mark.parametrize("safetensors", [True, False])
def test_a_timm_model_loads_from_a_folder_with_its_own_arguments(folder, safetensors):
    arguments = {"img_size": (32, 64)}
    model = timm.create_model("test_vit", **arguments)
    timm.models._hub.save_for_hf(model, folder, None, arguments, safetensors)
    torch.testing.assert_close(th.load_model(folder).state_dict(), model.state_dict())


def test_layers_may_have_names_that_no_file_may(tmp_path):
    names = ["attn:pattern", "con", "NUL", "Aux", "aux", 'a<b>|"c"?*', "a\\b", "a/b", "a. "]
    arrays = {name: np.full((2, 1), number) for number, name in enumerate(names)}
    stored = th.read_activations(th.write_activations(arrays, tmp_path))
    assert {name: value.tolist() for name, value in stored.items()} == {
        name: array.tolist() for name, array in arrays.items()
    }


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        (r"C:\a\b", r"\\?\C:\a\b"),
        (r"\\server\share\a", r"\\?\UNC\server\share\a"),
        (r"\\?\C:\a", r"\\?\C:\a"),
    ],
)
def test_the_form_of_a_long_windows_path(path, expected):
    assert files._without_length_limit(path) == expected


@pytest.mark.win32
def test_a_long_folder_gets_that_form(tmp_path):
    """Wine has no limit of 260 characters, so the tests above would pass there without it."""
    assert str(extract(tmp_path / FOLDERS["long"])).startswith("\\\\?\\")
    assert extract(tmp_path / "short") == tmp_path / "short"


@pytest.mark.win32
def test_a_folder_that_windows_forbids_is_an_error_that_names_it(tmp_path):
    with pytest.raises(th.StoreError, match=r"Could not write .*why\?"):
        extract(tmp_path / "why?")


# Other processes.


@contextmanager
def started(*args):
    """Yield a process once it has printed a line. It goes on when it is sent one."""
    with python(*args, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline()
        try:
            yield process
        finally:
            process.stdin.close()


def held_open(file, opening="open(sys.argv[1])"):
    return started("-c", f"import sys; held = {opening}; print(flush=True); sys.stdin.read()", file)


def test_two_writers_of_the_same_rows_leave_one_whole_store(tmp_path):
    with started(HERE / "workers.py", "second_writer", tmp_path / "store") as second:
        second.stdin.write(b"\n")
        second.stdin.flush()
        extract(tmp_path / "store", batch_size=1)
    assert second.returncode == 0
    check_whole(tmp_path / "store")
    assert not list((tmp_path / "store").glob(".*"))


def test_a_store_is_read_and_finished_while_another_process_has_a_part_open(tmp_path):
    extract(tmp_path, shard=(0, 2))
    with held_open(min(tmp_path.glob("part-*"))):
        check_whole(extract(tmp_path))


def test_replacing_a_file_waits_for_a_reader_to_finish(tmp_path):
    (file := tmp_path / "part").write_text("old")
    with held_open(file) as reader:
        threading.Timer(0.3, reader.stdin.close).start()
        files.write_whole(file, lambda draft: draft.write(b"new"))
    assert file.read_text() == "new"


@pytest.mark.win32
def test_a_file_that_stays_open_is_kept_and_the_error_says_why(tmp_path):
    (file := tmp_path / "part").write_text("old")
    with held_open(file), pytest.raises(th.StoreError, match="Another program may have it open"):
        files.write_whole(file, lambda draft: draft.write(b"new"))
    assert (file.read_text(), os.listdir(tmp_path)) == ("old", ["part"])


@pytest.mark.win32
def test_a_part_that_another_program_has_locked_is_not_called_damaged(tmp_path):
    locking = "__import__('_winapi').CreateFile(sys.argv[1], 1, 0, 0, 3, 0, 0)"  # shared with none
    with held_open(min(extract(tmp_path).glob("part-*")), locking):
        for job in (th.read_activations, extract):
            with pytest.raises(th.StoreError, match="Another program may have it open"):
                job(tmp_path)
    check_whole(tmp_path)
