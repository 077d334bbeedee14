"""Objects pickled by version 0.1.1 open, whole."""

import pickle
import shutil

import pytest

import torchhooks as th
from toys import FIXTURES, hook_count, in_place_model, python, rows, same, tiny_learner

PICKLE = FIXTURES / "objects-0.1.1.pkl"


@pytest.fixture
def held():
    return pickle.loads(PICKLE.read_bytes())


def test_results(held):
    same(held["activations"]["0"], [[1, -2], [2, -4]])
    assert held["activations"].row_names == ["a", "é"]
    assert repr(held["table"]) == repr(th.layer_info(in_place_model(), input_size=1))
    assert held["sizes"]["1"] == (1, 2)
    same(held["stored"]["0"], [[3, -6]])
    assert (held["total"].params, held["hook_info"][0].kind) == (2, "output")
    assert (held["stats_rows"][1].mean, held["findings"][0].problem) == (750_000, "exploding")
    assert held["error"].layer == "absent"


def test_a_runner(held):
    assert th.run_batches(held["runner"], rows(1), [5.0])[0]["loss"] == 9


def test_callbacks_work_in_another_fit(held):
    learn, (hooks, stats) = tiny_learner(), held["callbacks"]
    learn.fit(1, cbs=[hooks, stats])
    assert hooks.hooks.stored["0"].shape == (4, 5)
    assert (len(stats.stats), hook_count(learn.model)) == (10, 0)


def test_they_open_in_a_process_that_has_not_imported_the_package():
    code = f"import pickle, pathlib; pickle.loads(pathlib.Path({str(PICKLE)!r}).read_bytes())"
    assert python("-c", code).wait() == 0


def test_an_unfinished_store_resumes(tmp_path):
    path, x = shutil.copytree(FIXTURES / "store-v1-unfinished", tmp_path / "s"), rows(*range(40))
    th.extract_activations(in_place_model(), x, path=path)
    same(th.read_activations(path)["0"], x * rows(1, -2).T)
