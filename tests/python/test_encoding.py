"""Probes as models: weights, covariates, folds, trials and permutations, against peers."""

import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from himalaya.ridge import RidgeCV
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import minimize
from scipy.special import log_softmax, softmax
from scipy.stats import f_oneway, pearsonr
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.metrics import r2_score
from sklearn.model_selection import KFold
from sklearn.preprocessing import StandardScaler
from torch import nn

import torchhooks as th
from torchhooks.analyses.compare.probes import logistic, outcomes, ridge, validation
from torchhooks.analyses.compare.probes.permutations import Permutations
from torchhooks.analyses.compare.variables import Variable

randn = np.random.randn


@pytest.fixture(autouse=True)
def seeded():
    th.set_seed(0)


def close(found, expected, tolerance=1e-7):
    np.testing.assert_allclose(np.asarray(found), np.asarray(expected), atol=tolerance, rtol=0)


def named(values, names):
    found = th.Activations({"x": values})
    found.row_names = list(names)
    return found


def probe(*arguments, permutations=0, **options):
    return th.probe_layers(*arguments, permutations=permutations, keep=True, **options)


def one_penalty(monkeypatch, penalty):
    for module in (ridge, logistic):
        monkeypatch.setattr(module, "PENALTIES", torch.tensor([penalty], dtype=torch.float64))


@pytest.mark.parametrize(("width", "columns"), [(8, 3), (90, 3), (20, 250)])
def test_ridge_equals_himalaya(width, columns):
    x, new = randn(2, 60, width) * np.logspace(-1, 2, width) + 5
    y = (x / x.std(0))[:, :5] @ randn(5, columns) + randn(60, columns) + 7
    is_test = np.arange(60) >= 45
    found = probe(x, y, folds=np.where(is_test, 1, np.nan))

    def peer(train):
        # himalaya does not standardise within its inner folds, so it may choose a neighbour.
        scaler, inner = StandardScaler().fit(x[train]), KFold(3, shuffle=True, random_state=0)
        model = RidgeCV(np.logspace(4, -5, 19) * width, fit_intercept=True, cv=inner)
        model.fit(scaler.transform(x[train]), y[train])
        return lambda rows: model.predict(scaler.transform(rows)), model.coef_ / scaler.scale_[
            :, None
        ]

    def agreeing(ours, theirs):
        return np.isclose(ours, theirs, atol=1e-4).all(0).mean()

    fit = found.fits["x"]
    assert fit.fitted[~is_test].isnan().all()
    assert agreeing(fit.fitted[is_test], peer(~is_test)[0](x[is_test])) > 0.6
    predict, weights = peer(slice(None))
    assert min(agreeing(fit.predict(new), predict(new)), agreeing(fit.coef, weights)) > 0.6
    held_out = fit.fitted[is_test].numpy()
    close(found[0].columns, r2_score(y[is_test], held_out, multioutput="raw_values"))
    close(fit.predict(new), new @ fit.coef.numpy() + fit.intercept.numpy())
    assert found[0].se > 0


@settings(max_examples=15)
@given(st.integers(1, 70), st.integers(1, 3), st.integers(0, 99))
def test_covariates_are_unpenalised_and_fitted_within_folds(width, count, seed):
    random = np.random.default_rng(seed)
    known = random.normal(3, 20, (40, count))
    x = random.normal(size=(40, width)) + known[:, :1] / 20
    y = x[:, 0] + known.sum(1) / 10 + random.normal(size=40)
    fold = np.arange(40) % 4

    def by_hand(train):
        scaler = StandardScaler().fit(x[train])
        design = np.hstack([np.ones((40, 1)), known, scaler.transform(x)])
        penalty = np.diag([0] * (1 + count) + [0.3 * width] * width)
        own = design[train]
        return design @ np.linalg.solve(own.T @ own + penalty, own.T @ y[train])

    with pytest.MonkeyPatch.context() as patch:
        one_penalty(patch, 0.3)
        found = probe(x, y, folds=fold, covariates=known)
    held_out = np.choose(fold, [by_hand(fold != n) for n in range(4)])
    alone = [
        LinearRegression().fit(known[fold != n], y[fold != n]).predict(known) for n in range(4)
    ]
    close(found.fits["x"].fitted[:, 0], held_out)
    close(found.fits["x"].predict(x, known)[:, 0], by_hand(slice(None)))
    close(found[0].baseline, r2_score(y, np.choose(fold, alone)))
    close(found[0].gain, r2_score(y, held_out) - found[0].baseline)


@pytest.mark.parametrize(("count", "width"), [(2, 4), (4, 4), (3, 100)])
def test_logistic_weights_equal_scikit_learns(count, width, monkeypatch):
    one_penalty(monkeypatch, 0.1)
    x = randn(80, width) * np.logspace(0, 2, width) - 3
    y = ((x / x.std(0))[:, :count] + randn(80, count) + np.arange(count) / 2).argmax(1)
    scaler = StandardScaler().fit(x)
    peer = LogisticRegression(C=10 / width, class_weight="balanced", tol=1e-10, max_iter=999)
    peer.fit(scaler.transform(x), y)
    fit = probe(x, y, folds=2).fits["x"]
    close(fit.predict(x), peer.predict_proba(scaler.transform(x)), 1e-4)
    weights = fit.coef.diff() if count == 2 else fit.coef
    close(weights, (peer.coef_ / scaler.scale_).T, 1e-4)


def test_covariates_of_classes_are_unpenalised(monkeypatch):
    one_penalty(monkeypatch, 5)
    x, known = randn(90, 2), randn(90, 1)
    y = (np.hstack([x, known]) + randn(90, 3)).argmax(1)
    design = np.hstack([np.ones((90, 1)), known, StandardScaler().fit_transform(x)])

    def loss(weights):
        logs = log_softmax(design @ weights.reshape(4, 3), 1)[np.arange(90), y]
        return 5 * np.square(weights[6:]).sum() - (30 / np.bincount(y))[y] @ logs

    expected = softmax(design @ minimize(loss, np.zeros(12)).x.reshape(4, 3), 1)
    close(probe(x, y, covariates=known).fits["x"].predict(x, known), expected, 1e-4)
    assert probe(x, y, covariates=np.eye(3)[y])[0].baseline == 1


def test_r_is_of_all_held_out_rows_and_folds_can_be_given_back():
    x, y = randn(50, 4), randn(50, 2)
    y += x[:, :2]
    found = probe(x, y, metric="r", folds=4)
    fitted = found.fits["x"].fitted.numpy()
    close(found[0].columns, [pearsonr(fitted[:, n], y[:, n])[0] for n in range(2)])
    assert probe(x, y, metric="r", folds=found.fold)[0].columns == found[0].columns
    with pytest.raises(th.ArgumentError, match="is classes, whose `metric`"):
        probe(x, y[:, 0] > 0, metric="r")


def test_folds_that_mislead_are_named():
    x, y, rows = randn(40, 3), randn(40), np.arange(40)
    with pytest.raises(th.InputError, match="splits some of the `groups`"):
        probe(x, y, rows // 4, rows % 2)
    with pytest.raises(th.InputError, match="fixed test set"):
        probe(x, y, folds=np.ones(40))
    with pytest.warns(th.TorchhooksWarning, match="each is held out in turn"):
        probe(x, y, folds=rows > 30)
    with pytest.warns(th.TorchhooksWarning, match="No held-out row is of the class '0'"):
        probe(x, np.where(rows < 9, 0, 1 + rows % 2), folds=np.where(rows > 30, 1, np.nan))


@pytest.mark.parametrize("cells", [100, 10**6])
def test_a_column_with_missing_rows_is_as_it_would_be_alone(cells, monkeypatch):
    for module in (outcomes, validation):
        monkeypatch.setattr(module, "CELLS_AT_ONCE", cells)
    x, fold = randn(50, 2), np.arange(50) % 3
    y = x @ randn(2, 7) + randn(50, 7)
    y[:9, 1] = y[20:25, 2] = y[:, 3] = np.nan
    with pytest.warns(th.TorchhooksWarning, match="Nearly empty columns.*: 3"):
        found = probe(x, y, folds=fold, permutations=3)
    assert np.isnan([found[0].columns[3], found[0].column_p[3]]).all()
    close(found[0].score, np.nanmean(found[0].columns))
    for column in (0, 1, 2, 6):
        has = ~np.isnan(y[:, column])
        alone = probe(x[has], y[has, column], folds=fold[has])
        close(found[0].columns[column], alone[0].score)
        close(found.fits["x"].predict(x)[:, column], alone.fits["x"].predict(x)[:, 0])


def test_trials_are_averaged_by_name():
    names, fold = [f"s{n}" for n in range(30)], np.arange(30) % 3
    x, shown = randn(30, 3), np.random.permutation(np.r_[:30, :30, 5:20])
    trials = pd.DataFrame(x[shown, :2] + randn(75, 2), index=np.array(names)[shown])
    trials.iloc[np.flatnonzero(shown == 7)[0], 0] = np.nan
    known = pd.Series(randn(30)[shown], trials.index)
    means = [table.groupby(level=0).mean().loc[names].to_numpy() for table in (trials, known)]
    expected = probe(x, means[0], folds=fold, covariates=means[1])
    for folds in (fold, fold[shown]):
        found = probe(named(x, names), trials, folds=folds, covariates=known.to_numpy())
        close(found[0].columns, expected[0].columns)
    close(found.observed, means[0])
    with pytest.raises(th.InputError, match="`groups` differs between the trials"):
        probe(named(x, names), trials, np.arange(75) % 5)
    with pytest.raises(th.InputError, match="classes cannot be"):
        probe(named(x, names), trials[1] > 0)
    with pytest.raises(th.InputError, match="trials of 's0', which is no row"):
        probe(named(x[1:], names[1:]), trials)


def test_a_nearly_dead_unit_does_no_harm():
    x = randn(100, 5)
    y = x[:, 0] + 0.3 * randn(100)
    dead, fold = np.c_[x, np.r_[1, 1e-4, np.zeros(98)]], np.arange(100) % 5
    without = probe(x, y, folds=fold)[0].score
    assert 0.85 < without == pytest.approx(probe(dead, y, folds=fold)[0].score, abs=0.02)
    with pytest.warns(th.TorchhooksWarning, match="In 1 row of `new`.*far outside"):
        assert abs(probe(dead[1:], y[1:]).fits["x"].predict(dead[:1]) - y[0]) < 2


def test_equal_rows_share_a_fold():
    x, y = np.tile(randn(60, 100), (3, 1)), np.tile(randn(60), 3)
    with pytest.warns(th.TorchhooksWarning, match="60 of the 180 rows.*share a fold"):
        found = probe(x + 1e-7 * randn(180, 100), y)
    assert found[0].score < 0.1
    assert found.fold[:60] == found.fold[120:]
    with pytest.warns(th.TorchhooksWarning, match="separates rows"):
        probe(x, y, folds=np.arange(180) // 60)
    assert probe(x, y, np.arange(180))[0].score > 0.5
    for kept_apart in (x[:, :31], {"same": x, "other": randn(180, 2)}, x[np.arange(180) % 19]):
        assert probe(kept_apart, y).groups is None
    with pytest.raises(th.InputError, match="changes nothing"):
        probe(x, randn(180), np.arange(180) % 60, permutations=9)


@given(st.lists(st.integers(0, 5), min_size=2, max_size=30), st.booleans())
def test_permutations_respect_the_groups(labels, swap):
    groups = np.array(labels)
    present = np.arange(len(groups)) != 1
    order, groups = Permutations(1, len(groups), groups).order(0, swap, present), groups[present]
    if swap:
        donors = set(zip(groups, groups[order], strict=True))
        assert len(donors) == len(set(groups)) == len(set(groups[order]))
    else:
        assert sorted(order) == list(range(len(groups)))
        assert (groups[order] == groups).all()


def test_p_values_are_uniform_without_signal():
    group = np.arange(48) // 4
    x, known = randn(12, 6)[group] + 0.3 * randn(48, 6), randn(48)
    x[:, 0] += known
    for y, options, permuted in (
        (randn(12, 300)[group], {"groups": group}, "groups"),
        (randn(12, 300)[group] + randn(48, 300), {"groups": group}, "within groups"),
        (randn(48, 300) + 2 * known[:, None], {"covariates": known}, "all"),
    ):
        found = th.probe_layers(x, y, folds=3, permutations=19, **options)
        assert found.permuted == permuted
        assert 0.04 < np.mean(np.array(found[0].column_p) <= 0.1) < 0.16


def test_signal_gets_the_smallest_p_and_no_permutation_no_control():
    x = randn(40, 2)
    for y in (x[:, 0] + 0.3 * randn(40), x[:, 0] > 0):
        assert th.probe_layers(x, y, folds=2, permutations=4)[0].p == 1 / 5
    assert np.isnan(th.probe_layers(x, x[:, 0], permutations=0)[0].control)
    assert len(th.probe_layers(x, x[:, 0])[0]) == 7


def test_weights_steer_the_prediction_and_survive_a_pickle():
    model, x = nn.Sequential(nn.Linear(4, 6), nn.Tanh()), torch.randn(50, 4)
    probes = pickle.loads(pickle.dumps(probe(th.extract_activations(model, x), x[:, 0])))
    fit = probes.fits["0"]
    before = fit.predict(th.extract_activations(model, x))
    with th.hook_steer(model, "0", fit.coef / fit.coef.square().sum()):
        close(fit.predict(th.extract_activations(model, x)), before + 1, 1e-4)


def test_new_features_are_matched_or_refused():
    x = pd.DataFrame(randn(30, 3), columns=list("abc"))
    fit = probe({"model": {"layer": x}}, x.a).fits["model/layer"]
    close(fit.predict({"layer": x[["c", "a", "b"]]}), fit.predict(x.to_numpy()))
    for new, cause in (
        (x[["a", "b"]], "columns"),
        (randn(4, 2), "shape 2"),
        ({"z": x}, "no layer"),
    ):
        with pytest.raises(th.InputError, match=cause):
            fit.predict(new)
    with pytest.raises(th.ArgumentError, match="without covariates"):
        fit.predict(x, x.a)


def test_words_of_new_texts_are_predicted(minilm):
    texts = [f"{a} {b} unquestionably" for a in ("She", "Bartholomew", "We") for b in ("go", "ate")]
    lengths = [[float(len(word)) for word in text.split()] for text in texts]
    fit = probe(th.extract_activations(minilm, texts, "encoder"), lengths, folds=3).fits["encoder"]
    new = ["Harpsichords sound nice", "No"]
    words = th.extract_activations(minilm, new, "encoder", "word_mean")["encoder"].flatten(0, 1)
    expected = words[:4].double() @ fit.coef + fit.intercept
    close(fit.predict(th.extract_activations(minilm, new, "encoder")), expected, 1e-4)


@given(st.integers(0, 99))
def test_the_noise_ceiling_is_an_anovas(seed):
    random = np.random.default_rng(seed)
    by = np.r_[:6, :6, random.integers(0, 6, 15)]
    y = random.normal(size=(6, 3))[by] + random.normal(size=(27, 3)) + 1e4
    y[random.integers(0, 27, 4), 1], y[:, 2] = np.nan, 0.1
    columns = ([own[(by == n) & ~np.isnan(own)] for n in range(6)] for own in y.T[:2])
    expected = [1 - 1 / f_oneway(*filter(len, stimuli))[0] for stimuli in columns]
    close(th.noise_ceiling(y, by), [*expected, np.nan], 1e-6)


def test_the_true_model_reaches_the_ceiling():
    x, shown = randn(300, 3), np.tile(np.arange(300), 3)
    trials = pd.DataFrame(x[shown] @ randn(3, 20) + 3 * randn(900, 20), index=shown.astype(str))
    score = th.probe_layers(named(x, map(str, range(300))), trials)[0].score
    assert 0.3 < score == pytest.approx(th.noise_ceiling(trials).mean().item(), abs=0.03)
    with pytest.raises(th.InputError, match="repeats of some"):
        th.noise_ceiling(x, np.arange(300))


def test_a_long_tail_is_no_dead_unit():
    x = np.exp(2 * randn(100, 3))
    x[0, 0] = 40 * x[:, 0].max()
    assert probe(x, x.sum(1) + randn(100))[0].score > 0.999


def test_any_layer_can_say_what_the_rows_are(minilm):
    words = th.as_words([f"{who} ran home".split() for who in ("Ann", "Bo", "Cy", "Di", "Ed")])
    x = th.extract_activations(minilm, words, "encoder", "word_mean")
    found = probe({"plain": named(randn(15, 2), "abcdefghijklmno"), "model": x}, randn(15))
    assert (found.by, found.groups) == ("word", [n // 3 for n in range(15)])
    table = pd.DataFrame(randn(30, 2), [f"\u00e9{n}" for n in range(30)])
    outcome = table[0].sample(frac=1).rename(lambda name: name.replace("\u00e9", "e\u0301"))
    assert probe({"plain": randn(30, 2), "table": table}, outcome)[1].score > 0.99


def test_given_folds_that_keep_equal_rows_together_make_them_groups():
    stimulus = np.arange(90) % 30
    found = probe(randn(30, 40)[stimulus], randn(30)[stimulus], folds=stimulus % 3, permutations=3)
    assert (len(set(found.groups)), found.permuted) == (30, "groups")
    assert (
        probe(randn(30, 2), randn(30), folds=["test"] * 10 + [np.nan] * 20).fold[10:] == [None] * 20
    )


def test_a_reordered_outcome_leaves_flat_values_by_token_in_doubt():
    x, y = named(randn(6, 3, 2), "abcdef"), pd.DataFrame(randn(6, 3), list("fedcba"))
    outcome = Variable(y.to_numpy().ravel(), list(y.index), [3] * 6)
    with pytest.raises(th.InputError, match="unclear which of them `covariates` follows"):
        probe(x, outcome, covariates=randn(18))


def test_each_column_is_permuted_as_suits_it():
    group = np.arange(60) // 3
    x = randn(20, 2)[group] + 0.3 * randn(60, 2)
    by_group = x[::3, 0][group] * (1 + 1e-15 * randn(60))
    y = np.c_[by_group, x[:, 1], np.ones(60)]
    with pytest.warns(th.TorchhooksWarning, match="Constant columns"):
        (found,) = probe(x, y, group, permutations=9, covariates=randn(60))
    assert found.column_p[:2] == [0.1, 0.1]
    close(found.control, np.mean(found.column_controls[:2]))
    with pytest.warns(th.TorchhooksWarning, match="only a few groups"):
        probe(x, by_group + (np.arange(60) == 0), group, permutations=2)


def test_covariates_are_averaged_over_the_trials_that_count():
    names, shown = [f"s{n}" for n in range(30)], np.arange(90) % 30
    x, known, fold = named(randn(30, 2), names), randn(90), np.arange(30) % 3
    y = pd.Series(known + randn(90), np.array(names)[shown])
    y.iloc[40:55] = np.nan
    has = y.notna().to_numpy()
    found = probe(x, y, folds=fold, covariates=known)
    close(found[0].baseline, probe(x, y[has], folds=fold, covariates=known[has])[0].baseline)
    assert found.trials == 75
    with pytest.warns(th.TorchhooksWarning, match="lack different trials"):
        probe(x, y.to_frame().assign(whole=randn(90)), covariates=known)


def test_misleading_gains_and_ceilings_are_named():
    with pytest.warns(th.TorchhooksWarning, match="`gain` is too high"):
        probe(randn(60, 5), randn(60, 30), metric="r", covariates=randn(60))
    shown = np.r_[:200, np.repeat(np.arange(20), 11)]
    with pytest.warns(th.TorchhooksWarning, match="from 1 to 12 trials"):
        th.noise_ceiling(randn(200, 20)[shown] + 1.5 * randn(420, 20), shown)
