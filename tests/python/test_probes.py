"""Probes against plain scikit-learn pipelines, and top rows against sorting."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn import datasets, metrics
from sklearn import model_selection as selection
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import torchhooks as th

TEXTS = [
    f"{who} {does}{' unquestionably' * (i % 3 == 0)} {what}"
    for i, (who, does, what) in enumerate(
        (who, does, what)
        for who in ("She", "Somebody", "Bartholomew")
        for does in ("likes", "sees")
        for what in ("cats", "harpsichords")
    )
]


@pytest.fixture(autouse=True)
def seeded():
    th.set_seed(0)


def pipeline_predictions(x, y, folds):
    if y.dtype.kind == "f":
        model, grid = Ridge(), {"ridge__alpha": np.logspace(4, -5, 19) * x.shape[1]}
        inner, scoring = selection.KFold, "neg_mean_squared_error"
    else:
        model = LogisticRegression(class_weight="balanced", max_iter=2000)
        grid = {"logisticregression__C": 1 / (np.logspace(2, -3, 6) * x.shape[1])}
        inner = selection.StratifiedKFold

        def scoring(fitted, x, y):
            weights = 1 / np.bincount(y)[y]
            return -metrics.log_loss(y, fitted.predict_proba(x), sample_weight=weights)

    search = selection.GridSearchCV(
        make_pipeline(StandardScaler(), model),
        grid,
        scoring=scoring,
        cv=inner(3, shuffle=True, random_state=0),
    )
    return selection.cross_val_predict(search, x, y, cv=selection.PredefinedSplit(folds))


@pytest.mark.parametrize("noise", [0, 200])
def test_classes_equal_a_pipeline(noise):
    x, y = datasets.load_wine(return_X_y=True)
    x = np.hstack([x, np.random.randn(len(x), noise), np.ones((len(x), 1))])
    found = th.probe_layers(x, y, folds=3)
    expected = metrics.balanced_accuracy_score(y, pipeline_predictions(x, y, found.fold))
    assert found[0][:3] == ("x", "balanced_accuracy", pytest.approx(expected))
    assert found[0].control == pytest.approx(1 / 3, abs=0.12)


@pytest.mark.parametrize("width", [5, 100])
def test_numbers_and_matrices_equal_a_pipeline(width):
    x = np.random.randn(60, width) * np.logspace(-3, 3, width) + 1e4
    y = (x / x.std(0))[:, :2] + np.random.randn(60, 2) * [0.1, 1]
    found = th.probe_layers(x, y, folds=3)
    expected = [metrics.r2_score(own, pipeline_predictions(x, own, found.fold)) for own in y.T]
    assert found[0].columns == pytest.approx(expected)
    assert found[0].score == pytest.approx(np.mean(expected))
    th.set_seed(1)
    one = th.probe_layers(x, y[:, 0])[0]
    th.set_seed(1)
    assert one.score == pytest.approx(th.probe_layers(x, y)[0].columns[0])
    assert (one.metric, one.columns) == ("r_squared", None)


def test_the_error_is_that_of_the_folds_mean():
    x, y = datasets.load_iris(return_X_y=True)
    found = th.probe_layers(x[:, :2], y)
    right, fold = pipeline_predictions(x[:, :2], y, found.fold) == y, np.array(found.fold)
    each = [right[fold == number].mean() for number in range(5)]
    assert found[0].se == pytest.approx(np.std(each, ddof=1) / 5**0.5)


def test_noise_is_at_chance_even_for_a_rare_class():
    x = {"noise": np.random.randn(200, 500)}
    assert th.probe_layers(x, np.arange(200) < 40)[0].score == pytest.approx(0.5, abs=0.1)
    assert -0.1 < th.probe_layers(x, np.random.randn(200))[0].score < 0.03


def test_groups_stop_a_probe_from_recognising_the_speaker():
    speaker = np.arange(240) // 6
    x, y = np.random.randn(40, 60)[speaker] + 0.1 * np.random.randn(240, 60), speaker % 2
    assert th.probe_layers(x, y)[0].score > 0.95
    found = th.probe_layers(x, y, groups=speaker)
    assert found[0].score < 0.7
    assert len(set(zip(speaker, found.fold, strict=True))) == 40


def test_a_class_that_some_folds_lack():
    y = np.array(["a"] * 20 + ["b"] * 20 + ["c"] * 3)
    x = (y[:, None] == ["a", "b", "c"]) + 0.01 * np.random.randn(43, 3)
    assert th.probe_layers(x, y)[0][2:4] == (1, 0)
    with pytest.raises(th.InputError, match=r"class 'c' \(1 row\) is in one fold"):
        th.probe_layers(x[:41], y[:41])
    with pytest.raises(th.InputError, match="needs two groups"):
        th.probe_layers(x, y, groups=np.arange(43) // 4)


def test_constant_and_missing_values():
    x, y = {"dead": np.ones((30, 2)), "live": np.random.randn(30, 2)}, np.arange(30) % 2
    assert th.probe_layers(x, y)[0].score == 0.5
    outcome = np.stack([x["live"][:, 0], np.ones(30)], 1)
    with pytest.warns(th.TorchhooksWarning, match="Constant columns.*: 1"):
        found = th.probe_layers(x, outcome)[1]
    assert found.score == found.columns[0] > 0.99
    with pytest.warns(th.TorchhooksWarning, match="1 row with a missing outcome"):
        assert th.probe_layers(x, [None, *map(str, y[1:])]).fold[0] is None
    for bad, cause in ((y + np.inf, "infinite"), (y[1:], "29 values"), (y * 0, "one class")):
        with pytest.raises(th.InputError, match=cause):
            th.probe_layers(x, bad)
    with pytest.raises(th.InputError, match="at least 6 rows"):
        th.probe_layers(np.random.randn(4, 2), y[:4])


def test_tokens_and_words(minilm, tmp_path):
    def probed(x, outcome, **options):
        th.set_seed(1)
        return th.probe_layers(x, outcome, folds=3, **options)

    store = th.extract_activations(minilm, TEXTS, "encoder", path=tmp_path / "s")
    x, table = th.read_activations(store), th.token_table(store)
    flat = torch.stack([x["encoder"][token.row, token.position] for token in table])
    places = np.array([token.position for token in table], float)
    expected = probed({"encoder": flat}, places, groups=[token.row for token in table])
    assert probed(x, places) == probed(store, places) == expected
    assert expected[0].score > 0.8

    lengths = [[float(len(word)) for word in text.split()] for text in TEXTS]
    by_word = probed(th.extract_activations(minilm, TEXTS, "encoder", "word_mean"), lengths)
    assert by_word.by == probed(x, lengths).by == "word"
    assert probed(x, lengths)[0].score == pytest.approx(by_word[0].score, abs=1e-4)
    with pytest.raises(th.InputError, match="3 values for row 0, which has 4 words"):
        probed(x, lengths[1:] + lengths[:1])
    with pytest.raises(th.InputError, match=r"12 rows and \d+ tokens and 40 words"):
        probed(x, places[1:])


@given(st.integers(1, 90), st.integers(1, 12), st.integers(0, 99))
def test_top_rows_equal_a_stable_sort(tmp_path_factory, rows, n, seed):
    x = np.random.default_rng(seed).integers(-9, 0, (rows, 3, 2, 2)).astype(float)
    store = th.write_activations({"a": x}, tmp_path_factory.mktemp("s"))
    peaks = x.max((2, 3))
    expected = [
        (unit, rank, row, None, peaks[row, unit], None, None)
        for unit in (2, 0)
        for rank, row in enumerate(np.argsort(-peaks[:, unit], kind="stable")[:n])
    ]
    assert th.top_rows({"a": x}, "a", [2, 0], n, dim=1) == expected
    assert th.top_rows(store, "a", [2, 0], n, dim=-3) == expected


def test_top_rows_name_the_token_and_skip_padding(minilm, tmp_path, monkeypatch):
    monkeypatch.setattr("torchhooks.representations.representation.BLOCK_BYTES", 10**5)
    texts = TEXTS * 3
    store = th.extract_activations(minilm, texts, "encoder", path=tmp_path / "s")
    found = th.top_rows(store, "encoder", [5, 300], 36)
    assert len(found) == 72
    for top in found[::7]:
        alone = th.extract_activations(minilm, [texts[top.row]], "encoder")
        value, place = alone["encoder"][0, :, top.unit].max(0)
        assert top.value == pytest.approx(value.item(), abs=1e-4)
        assert (top.position, top.token) == (place, th.token_table(alone)[place].token)
    words = th.extract_activations(minilm, texts, "encoder", "word_mean")
    for top in th.top_rows(words, "encoder", range(9), 3):
        assert top.token.strip().lower() == texts[top.row].split()[top.position].lower()


def test_top_rows_take_their_units_from_the_axes(resnet, photos):
    x = th.extract_activations(resnet, photos, ["layer4", "fc"])
    assert th.top_rows(x, "fc", 285, 1)[0].row == 0
    assert th.top_rows(x, "fc", 285, 1).files == {0: photos[0]}
    found = th.top_rows(x, "layer4", n=1)
    assert [top.value for top in found] == x["layer4"].amax((0, 2, 3)).tolist()
    with pytest.warns(th.TorchhooksWarning, match="`dim` settles it"):
        th.top_rows(dict(x), "layer4")
    with pytest.raises(th.ArgumentError, match="from 0 to 511"):
        th.top_rows(x, "layer4", 512)
