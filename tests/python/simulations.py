"""Simulated studies with a known truth. The tests run a few, and the benchmarks many."""

import numpy as np
from scipy.spatial.distance import pdist
from scipy.stats import spearmanr

import torchhooks as th


def stimuli(random, rows, noise=0.7):
    """Return four causes, and two layers that see them equally well."""
    causes = random.normal(size=(rows, 4))
    return causes, {name: causes + noise * random.normal(size=causes.shape) for name in "ab"}


def subject(random, causes):
    """Each subject weighs the causes in their own way, and has noise of their own size."""
    noise = random.uniform(0.5, 1.5) * random.normal(size=causes.shape)
    return causes * random.lognormal(0, 0.4, 4) + noise


def true_similarity(noise, draws):
    """The mean over subjects of the correlation in the population of stimuli, by SciPy."""
    random, each = np.random.default_rng(0), []
    for _ in range(draws):
        causes, layers = stimuli(random, 150, noise)
        each.append(spearmanr(pdist(layers["a"]), pdist(subject(random, causes)))[0])
    return np.mean(each)


def subjects_study(random, truth, rows, subjects, noise, bootstrap):
    """Return whether the interval covers the truth, and whether the layers seem to differ."""
    causes, layers = stimuli(random, rows, noise)
    people = [subject(random, causes) for _ in range(subjects)]
    result = th.compare_subjects(layers, people, "euclidean", bootstrap)
    return result[0].lower <= truth <= result[0].upper, *differ(result, bootstrap)


def differ(result, bootstrap):
    """Return whether the interval covers the true difference of 0, and whether p is below 0.05."""
    (test,) = th.layer_differences(result, bootstrap)
    return test.lower <= 0 <= test.upper, test.p < 0.05


def layers_study(random, method, rows, bootstrap):
    causes, layers = stimuli(random, rows)
    result = th.compare_layers(layers, subject(random, causes), method, "euclidean", bootstrap)
    return differ(result, bootstrap)


def probes_study(random, rows, noise, bootstrap, classes=False, group_size=1, width=4):
    causes, layers = stimuli(random, rows // group_size, noise)
    outcome = causes.sum(1) + random.normal(size=len(causes))
    groups = np.arange(rows) // group_size
    layers = {
        name: np.pad(layer[groups], [(0, 0), (0, width - 4)])
        + 0.2 * random.normal(size=(rows, width))
        for name, layer in layers.items()
    }
    outcome = outcome[groups] > 0 if classes else outcome[groups]
    groups = groups if group_size > 1 else None
    return differ(th.probe_layers(layers, outcome, groups, permutations=0, keep=True), bootstrap)
