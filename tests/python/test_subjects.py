"""Several subjects, conditions and tests between layers, against rsatoolbox and SciPy."""

from itertools import combinations

import numpy as np
import pandas as pd
import pytest
import rsatoolbox as peer
import soundfile
import torch
from hypothesis import given
from hypothesis import strategies as st
from rsatoolbox.util.inference_util import _dual_bootstrap
from scipy import stats
from scipy.spatial.distance import pdist, squareform
from sklearn.metrics import balanced_accuracy_score, r2_score

import simulations
import torchhooks as th
from torchhooks.analyses.compare import bootstrap

randn = np.random.randn


@pytest.fixture(autouse=True)
def seeded():
    th.set_seed(0)


@pytest.fixture
def draws(monkeypatch):
    """The counts of every resample that is drawn, as lists of the indices in each."""
    drawn, draw = [], bootstrap.resamples

    def recorded(count, rows):
        counts = draw(count, rows)
        drawn.append([np.repeat(np.arange(rows), own) for own in counts.long().numpy()])
        return counts

    monkeypatch.setattr(bootstrap, "resamples", recorded)
    return drawn


def close(found, expected, tolerance=1e-9):
    np.testing.assert_allclose(np.asarray(found), np.asarray(expected), atol=tolerance, rtol=0)


def named(values, names):
    found = th.Activations({"x": values})
    found.row_names = list(names)
    return found


def study(rows=14, subjects=5):
    random = np.random.default_rng(0)
    causes, layers = simulations.stimuli(random, rows)
    return layers | {"c": randn(rows, 3)}, [
        simulations.subject(random, causes) for _ in range(subjects)
    ]


def spearman(a, b):
    return stats.spearmanr(a, b, nan_policy="omit")[0]


def test_similarity_and_ceiling_equal_rsatoolbox():
    layers, people = study()
    found = th.compare_subjects(layers, people, bootstrap=0)
    models, data = (
        peer.rdm.RDMs(np.array([pdist(own, "correlation") for own in side]))
        for side in (layers.values(), people)
    )
    expected = peer.rdm.compare(models, data, "spearman")
    close(found.subjects, expected)
    close([line.similarity for line in found], expected.mean(1))
    close(found.ceiling, peer.inference.boot_noise_ceiling(data, "spearman"))
    assert np.isnan(found[0].lower)
    with pytest.raises(th.ArgumentError, match="made with one"):
        th.layer_differences(found)
    with pytest.raises(th.InputError, match="at least 2 subjects"):
        th.compare_subjects(layers, people[:1])


def test_intervals_and_tests_are_the_dual_bootstraps(draws):
    layers, people = study()
    found = th.compare_subjects(layers, people, "euclidean", 25, 0.9)

    def by_subject(rows):
        kept = pdist(rows[:, None]) > 0
        ranks = [stats.rankdata(pdist(own[rows])[kept]) for own in (*layers.values(), *people)]
        return np.corrcoef(ranks)[:3, 3:]

    whole = by_subject(np.arange(14))
    samples = [
        [own[:, who].mean(1), whole[:, who].mean(1), own.mean(1)]
        for own, who in zip(map(by_subject, draws[0]), draws[1], strict=True)
    ]
    errors = np.sqrt(_dual_bootstrap(np.var(samples, 0, ddof=1), 5, 14))
    close([line.upper - line.similarity for line in found], errors * stats.t.ppf(0.95, 4))
    tests = th.layer_differences(found)
    for test, (i, j) in zip(tests, combinations(range(3), 2), strict=True):
        gaps = np.array(samples)[..., i] - np.array(samples)[..., j]
        error = np.sqrt(_dual_bootstrap(gaps.var(0, ddof=1), 5, 14))
        close(test.difference, whole[i].mean() - whole[j].mean())
        close(test.difference - test.lower, error * stats.t.ppf(0.95, 4))
        close(test.p, 2 * stats.t.sf(abs(test.difference) / error, 4))
    p, adjusted = np.array(sorted((test.p, test.p_adjusted) for test in tests)).T
    close(adjusted, np.maximum.accumulate(p * [3, 2, 1]).clip(max=1))


@given(st.integers(0, 99))
def test_missing_pairs_are_left_out(seed):
    (layers, people), random = study(9, 3), np.random.default_rng(seed)
    people[0][random.integers(9)] = np.nan
    rated = pdist(people[1]).round()
    rated[random.integers(0, 36, 5)] = np.nan
    cells = [pdist(people[0]), rated, pdist(people[2])]
    expected = np.array([[spearman(pdist(a), b) for b in cells] for a in layers.values()])
    y = [people[0], squareform(rated, checks=False), people[2]]
    found = th.compare_subjects(layers, y, "euclidean", 20)
    close(found.subjects, expected)
    assert found[0].lower < found[0].similarity < found[0].upper
    close(th.compare_layers(layers, y[1], "rsa", "euclidean"), expected[:, 1:2])
    shares = stats.rankdata(cells, axis=1, nan_policy="omit") - 0.5
    shares = pd.DataFrame(shares / np.isfinite(cells).sum(1, keepdims=True))
    others = [spearman(cells[n], shares.drop(n).mean().round(10)) for n in range(3)]
    close(found.ceiling[0], np.mean(others))


@pytest.mark.parametrize("are_classes", [False, True])
def test_probes_are_tested_on_their_held_out_groups(are_classes, draws):
    x, group = {"good": randn(60, 2), "poor": randn(60, 2)}, np.arange(60) // 3
    y = x["good"] + 0.3 * randn(60, 2)
    y = y.argmax(1) if are_classes else y
    probes = th.probe_layers(x | {"same": x["good"]}, y, group, 3, permutations=0, keep=True)
    test, same, _ = th.layer_differences(probes, 20)

    def score(layer, groups):
        rows = (3 * groups[:, None] + np.arange(3)).ravel()
        fitted = probes.fits[layer].fitted.numpy()[rows]
        if are_classes:
            return balanced_accuracy_score(y[rows], fitted.argmax(1))
        return r2_score(y[rows], fitted)

    gaps = [score("good", groups) - score("poor", groups) for groups in draws[0]]
    error = np.std(gaps, ddof=1) * (20 / 19 * (1 + 60 / 40)) ** 0.5
    close(test.p, 2 * stats.t.sf((probes[0].score - probes[1].score) / error, 19))
    assert (test.p_adjusted < 0.01, same.p) == (True, 1)


def test_layers_of_x_are_paired_within_each_of_y(draws):
    layers, people = study(25)
    result = th.compare_layers(layers, {"p": people[0], "q": people[1]}, "rsa", "euclidean", 20)
    tests = th.layer_differences(result)
    assert [(test.y, *test[:2]) for test in tests][2:4] == [("p", "b", "c"), ("q", "a", "b")]

    def gap(rows):
        a, b, y = (
            pdist(own[rows])[pdist(rows[:, None]) > 0]
            for own in (layers["a"], layers["b"], people[1])
        )
        return spearman(a, y) - spearman(b, y)

    error = np.std([gap(rows) for rows in draws[0]], ddof=1)
    close(tests[3].upper, gap(np.arange(25)) + error * stats.t.ppf(0.975, 24))


def test_inference_holds_in_simulation():
    random, truth = np.random.default_rng(2), simulations.true_similarity(0.7, 60)
    runs = [simulations.subjects_study(random, truth, 20, 8, 0.7, 60) for _ in range(50)]
    covered, _, differed = np.sum(runs, 0)
    assert (covered >= 46, differed <= 4) == (True, True)
    assert (
        sum(simulations.probes_study(random, 80, 0.7, 60, group_size=4)[1] for _ in range(30)) <= 2
    )


def trials(runs, units, conditions=5):
    order = np.random.permutation(2 * conditions * runs)
    condition, run = order % conditions, order // (2 * conditions)
    noise = randn(len(order), units) + randn(len(order), 1)
    return randn(conditions, units)[condition] + noise * np.arange(1, units + 1), condition, run


@pytest.mark.parametrize("distance", ["correlation", "euclidean"])
def test_conditions_are_averaged(distance):
    x, condition, _ = trials(2, 6)
    found = th.rdm(x[1:], distance, condition=condition[1:] * 3.0)
    means = pd.DataFrame(x[1:]).groupby(condition[1:]).mean()
    close(found["x"], squareform(pdist(means, distance)))
    assert found.row_names == ["0", "3", "6", "9", "12"]
    assert th.rdm(x[:4], condition=list("zaza")).row_names == ["z", "a"]


@pytest.mark.parametrize(("runs", "units"), [(2, 6), (3, 6), (4, 6), (5, 60)])
def test_crossnobis_equals_rsatoolbox(runs, units):
    x, condition, run = trials(runs, units)
    data = peer.data.Dataset(x, obs_descriptors={"condition": condition, "run": run})

    def theirs(pair):
        others = data.subset_obs("run", np.setdiff1d(run, pair)) if runs > 3 else None
        noise = peer.data.prec_from_unbalanced(others, "condition") if others else None
        own = data.subset_obs("run", list(pair))
        return peer.rdm.calc_rdm_crossnobis(own, "condition", noise, "run").get_matrices()[0]

    found = th.rdm(x, "crossnobis", condition=condition, run=run)
    close(found["x"], np.mean([theirs(pair) for pair in combinations(range(runs), 2)], 0))
    assert found.whitened == (runs > 3)


def test_crossnobis_is_unbiased_and_says_what_it_lacks():
    condition, run = np.arange(120) % 30, np.arange(120) // 30
    options = {"distance": "crossnobis", "condition": condition, "run": run}
    noise = {str(n): randn(120, 100) + randn(120, 1) for n in range(25)}
    assert abs(np.mean([own.mean() for own in th.rdm(noise, **options).values()])) < 0.02
    with pytest.warns(th.TorchhooksWarning, match="1 unit of 3 .* no noise"):
        th.rdm(np.c_[randn(120), condition, np.ones(120)], **options)
    with pytest.warns(th.TorchhooksWarning, match="missing for 30 pairs"):
        th.rdm(randn(120, 2), **options | {"condition": np.r_[99, condition[1:]]})
    with pytest.raises(th.ArgumentError, match="needs `condition` and `run`"):
        th.rdm(randn(120, 2), "crossnobis", condition=condition)


def test_nested_mappings_keep_every_layer(tmp_path):
    a, b = torch.randn(2, 10, 3).double()
    store = th.write_activations({"late": b}, tmp_path / "s")
    x = {"cnn": {"early": a, "late": b}, "vit": store, "own": th.Activations({"lstm": (a, b)})}
    found = th.compare_layers(x, b)
    assert found.x_layers == ["cnn/early", "cnn/late", "vit/late", "own/lstm"]
    close(found[:, 0], th.compare_layers(a, b).item() ** np.array([1, 0, 0, 1]))
    assert list(th.rdm(x, layers=["cnn", "*/late"])) == found.x_layers[:3]
    with pytest.warns(th.TorchhooksWarning, match="stands for the first"):
        th.rdm({"pair": (a, b)})


def test_distances_that_are_slightly_off_are_not_features():
    x = randn(12, 4)
    square = squareform(pdist(x))
    square[2, 5] += 1e-5
    close(th.compare_layers(x, square, "rsa", "euclidean"), [[1]])
    for broken in (square + np.triu(square) / 10, np.tril(square)):
        with pytest.warns(th.TorchhooksWarning, match="not symmetric"):
            th.compare_layers(x, broken, "rsa", "euclidean")


def test_rows_of_files_meet_names_that_are_their_paths(resnet, photos):
    x = th.extract_activations(resnet, list(photos), "layer1", "spatial_mean")
    moved, paths = x["layer1"].roll(1, 0), np.roll(photos, 1).tolist()
    for names in (paths, [path.rsplit("/")[-1] for path in paths]):
        close(th.compare_layers(x, named(moved, names), "rsa"), [[1]])
    with pytest.warns(th.TorchhooksWarning, match="paired by their order.*'a'"):
        assert th.compare_layers(x, named(moved, "abcd"), "rsa") < 1
    with pytest.warns(th.TorchhooksWarning, match="same files.* in different orders"):
        th.compare_layers(x, th.extract_activations(resnet, paths, "layer1", "spatial_mean"), "rsa")


def test_rows_of_texts_meet_names_that_are_those_texts(minilm):
    texts = ["Zoë ran.", "a cat", "harpsichord", "Taxes are due", "red", "It's blue"]
    x = th.extract_activations(minilm, texts, "encoder", "token_mean")
    close(th.compare_layers(x, named(x["encoder"].flip(0), texts[::-1]), "rsa"), [[1]])
    with pytest.warns(th.TorchhooksWarning, match="paired by their order"):
        th.compare_layers(x, named(x["encoder"], [*texts[1:], "another"]))
    outcome = pd.Series(np.arange(6.0), texts)[::-1]
    close(th.probe_layers(x, outcome, folds=2, keep=True).observed[:, 0], range(6))


def test_rows_of_sounds_meet_their_paths(tmp_path):
    paths = [str(tmp_path / f"{number}.wav") for number in range(4)]
    for path in paths:
        soundfile.write(path, randn(400) / 9, 16000)
    model = torch.nn.Sequential(torch.nn.Linear(400, 5))
    x = th.extract_activations(model, th.as_sounds(paths, rate=16000))
    x.row_names = None
    close(th.compare_layers(x, named(x["0"].flip(0), paths[::-1])), [[1]])
    assert th.top_rows(x, "0").files is None


def test_unnamed_rows_beside_subjects_in_different_orders_are_a_guess():
    x = randn(6, 3)
    people = [named(x, "abcdef"), named(x[::-1].copy(), "fedcba")]
    with pytest.warns(th.TorchhooksWarning, match="That is a guess"):
        th.compare_subjects(x, people, bootstrap=0)
    with pytest.raises(th.InputError, match="If they are trials"):
        th.compare_subjects(x, [named(x, "aabbcc"), named(x, "abcabc")])
