"""Objects pickled by versions 0.1.1 and 0.4.0 open, whole."""

import pickle
import shutil

import pytest

import torchhooks as th
from toys import FIXTURES, hook_count, in_place_model, python, rows, same, tiny_learner

PICKLE = FIXTURES / "objects-0.1.1.pkl"
LATER_PICKLE = FIXTURES / "objects-0.4.0.pkl"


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
    code = "import pickle, sys; [pickle.load(open(file, 'rb')) for file in sys.argv[1:]]"
    assert python("-c", code, LATER_PICKLE, PICKLE).wait() == 0


@pytest.fixture
def later():
    return pickle.loads(LATER_PICKLE.read_bytes())


def test_later_results_keep_their_labels(later):
    assert th.token_table(later["activations"])[1][2:] == ("w1", 6, 0, 0, 2, "a")
    assert th.axes(later["gradients"]) == {"transformer.h.0": ("row", "token", "feature")}
    assert set(later["attention"].sides.values()) == {("text", "text")}
    assert later["attention"].patches is None
    assert th.attention_rollout(later["attention"]).shape == (2, 4, 4)
    assert "input_ids: 2x4" in repr(later["model_input"])
    assert th.compare_layers(later["rdm"]).x_layers == later["similarity"].x_layers
    assert (later["attribution"].method, later["cam"].method) == ("integrated_gradients", "gradcam")
    assert later["norms"].params[0] == "0.weight"


def test_later_tables_keep_their_rows_and_attributes(later):
    assert [line.text for line in later["surprisal"]] == ["w1", "w2", "w3"]
    assert (later["lens"][0].rank, later["parts"][0].part) == (1, "embedding")
    assert later["sweep"][0]["score"] != later["sweep"].score
    assert (later["sweep"].source_score, later["texts"].row_names) == (None, ["a", "b"])
    assert (later["probes"].by, len(later["probes"].fold)) == ("row", 12)
    assert (later["top"][0].name, later["top"].rows, later["top"].files) == ("r11", 12, None)
    assert (later["blocks"][0].part, later["tokens"][1].token) == ("block_input", "w1")
    assert later["ops"][0].op and later["graph"].nodes and later["table"].totals["params"] == 28
    assert (later["sizes"]["1"], later["total"].params) == ((1, 2), 2)


def test_later_live_objects_still_work(later):
    model = later["holder"]
    same(model(rows(1, 3)), [[1, 0], [3, 0]])
    same(model.hooks.stored["0"], [[1, -4], [3, -4]])
    same(model.recorder.data["1"], [2, 0])
    assert [row.layer for row in model.stats.rows()]
    assert th.run_batches(later["runner"], rows(1), [[1.0, 2.0]])[0]["loss"] == 2
    assert later["snapshot"].rows() == later["snapshot_rows"]
    assert th.layer_gradients(in_place_model(), rows(1), "1", later["versus"])["1"].sum() == 0
    assert [len(described) for described in later["described"]] == [2, 1, 1]


def test_an_unfinished_store_resumes(tmp_path):
    path, x = shutil.copytree(FIXTURES / "store-v1-unfinished", tmp_path / "s"), rows(*range(40))
    th.extract_activations(in_place_model(), x, path=path)
    same(th.read_activations(path)["0"], x * rows(1, -2).T)
