"""CKA, RSA and distances, against ckatorch, rsatoolbox, SciPy and brute force."""

from itertools import permutations

import numpy as np
import pytest
import rsatoolbox
import torch
from ckatorch import cka_base
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import pdist, squareform
from scipy.stats import spearmanr

import torchhooks as th
from torchhooks.analyses.compare import bootstrap, cka, pairs
from torchhooks.representations import representation


def layers(rows, *widths, seed=0):
    generator = torch.Generator().manual_seed(seed)
    shared = torch.randn(rows, 3, generator=torch.Generator().manual_seed(99)).double()

    def layer(width):
        mixed = shared @ torch.randn(3, width, generator=generator).double()
        return mixed + torch.randn(rows, width, generator=generator)

    return {f"l{i}": layer(width) for i, width in enumerate(widths)}


def named(values, names):
    found = th.Activations(values)
    found.row_names = list(names)
    return found


def close(found, expected, tolerance=1e-9):
    np.testing.assert_allclose(np.asarray(found), np.asarray(expected), atol=tolerance, rtol=0)


def peer_cka(x, y):
    flat = [[value.flatten(1).double() for value in side.values()] for side in (x, y)]
    return [[float(cka_base(a, b, unbiased=True)) for b in flat[1]] for a in flat[0]]


@pytest.fixture
def little_memory(monkeypatch):
    for module in (cka, pairs, representation):
        monkeypatch.setattr(module, "BLOCK_BYTES", 2000)
    monkeypatch.setattr(pairs, "_HELD_BYTES", 5000)
    monkeypatch.setattr(cka, "_SUMS_BYTES", 8 * 25 * 25)
    monkeypatch.setattr(cka, "_TILES_BYTES", 8 * 25 * 25)
    monkeypatch.setattr(cka, "_WIDEST_STRIP", 25)


@given(st.integers(8, 90), st.lists(st.integers(2, 40), min_size=1, max_size=3), st.integers(0, 9))
def test_cka_equals_ckatorch(rows, widths, seed):
    x, y = layers(rows, *widths, seed=seed), layers(rows, 5, 9, seed=seed + 1)
    close(th.compare_layers(x, y), peer_cka(x, y), 1e-6)
    close(th.compare_layers(x), peer_cka(x, x), 1e-6)


@pytest.mark.parametrize("rows", [33, 300])
def test_both_routes_are_exact_in_pieces_and_from_stores(rows, tmp_path, little_memory):
    x, y = layers(rows, 60, 7, 31), layers(rows, 40, 3, seed=1)
    stores = [th.write_activations(own, tmp_path / name) for own, name in ((x, "x"), (y, "y"))]
    close(th.compare_layers(*stores), peer_cka(x, y), 1e-6)
    close(th.compare_layers(stores[0], y), th.compare_layers(x, y))
    close(
        th.compare_layers(stores[0], layers=["l0", "l2"], y_layers="l1"),
        th.compare_layers(x)[::2, 1:2],
    )


@pytest.mark.parametrize(("rows", "width"), [(100, 5000), (3000, 20)])
def test_noise_gives_zero(rows, width):
    found = th.compare_layers(torch.randn(rows, width), torch.randn(rows, width))
    assert abs(found.item()) < 0.05


@pytest.mark.parametrize("rows", [20, 400])
def test_cka_ignores_rotation_scale_offset_and_constant_units(rows):
    x = layers(rows, 12)["l0"]
    turned = 1e-3 * x @ torch.linalg.qr(torch.randn(12, 12).double())[0] + 1e5
    close(th.compare_layers(x, torch.cat([turned, torch.full((rows, 4), 0.1)], 1)), [[1]], 1e-7)


def test_euclidean_distances_give_the_cka_of_their_features():
    x, y = layers(30, 4, 50), layers(30, 6, seed=1)
    close(th.compare_layers(x, th.rdm(y, "euclidean")), th.compare_layers(x, y))
    with pytest.raises(th.InputError, match="Use the method 'rsa'"):
        th.compare_layers(x, th.rdm(y))


@pytest.mark.parametrize("distance", ["correlation", "cosine", "euclidean"])
def test_distances_and_rsa_equal_scipy(distance, tmp_path, little_memory):
    x, y = layers(41, 50, 6), layers(41, 9, seed=1)
    found = th.rdm(th.write_activations(x, tmp_path / "x"), distance)
    for name, value in x.items():
        close(found[name], squareform(pdist(value, distance)))
    expected = [[spearmanr(pdist(a, distance), pdist(y["l0"], distance))[0]] for a in x.values()]
    close(th.compare_layers(x, y, "rsa", distance), expected)
    close(th.compare_layers(found, squareform(pdist(y["l0"], distance)), "rsa"), expected)


def test_pretrained_layers_equal_both_peers(resnet, vit, photos):
    crops = [th.model_input(resnet, photos)["x"].roll(40 * i, 3) for i in range(3)]
    x = th.extract_activations(resnet, torch.cat(crops), ["layer2", "layer4"])
    last = th.find_layers(vit, type="ViTLayer")[-1]
    y = th.extract_activations(vit, torch.cat(crops), last, "patch_mean")
    close(th.compare_layers(x, y), peer_cka(x, y), 1e-6)

    def theirs(value):
        data = rsatoolbox.data.Dataset(value.flatten(1).double().numpy())
        return rsatoolbox.rdm.calc_rdm(data, "correlation")

    target = theirs(y[last])
    expected = [
        rsatoolbox.rdm.compare(theirs(value), target, "spearman")[0] for value in x.values()
    ]
    close(th.compare_layers(x, y, "rsa"), expected)


def test_close_rows_keep_their_euclidean_distance():
    x = torch.tensor([[1e6, 0], [1e6, 1e-4], [-1e6, 0], [-1e6, 0]], dtype=torch.float64)
    found = th.rdm(x, "euclidean")["x"]
    assert (found[0, 1].item(), found[2, 3].item()) == (pytest.approx(1e-4), 0)


def test_equal_distances_are_ties():
    x, classes = layers(30, 8)["l0"], torch.arange(30) % 7
    expected = spearmanr(pdist(x, "correlation"), pdist(classes[:, None], "hamming"))[0]
    close(th.compare_layers(x, torch.eye(7)[classes] * 0.3 + 0.1, "rsa"), [[expected]])


@pytest.mark.parametrize("method", ["cka", "rsa"])
def test_rows_are_matched_by_name(method, tmp_path):
    x, y, order = layers(70, 5), layers(70, 6, seed=1), torch.randperm(70)
    expected, x = th.compare_layers(x, y, method), named(x, map(hex, range(70)))
    moved = named({"l0": y["l0"][order]}, map(hex, order.tolist()))
    stores = [th.write_activations(own, tmp_path / name) for own, name in ((x, "x"), (moved, "y"))]
    for both in ((x, moved), (x, stores[1]), stores):
        close(th.compare_layers(*both, method), expected)
    with pytest.raises(th.InputError, match=r"Only 'l0' of `x` has '0x0'\. Only .* has '0x46'"):
        th.compare_layers(x, named(y, map(hex, range(1, 71))), method)
    with pytest.raises(th.InputError, match="has 70 and `y` has 9"):
        th.compare_layers(x, torch.randn(9, 2), method)


def brute_hsic(a, b, drawn):
    kernels = [(side @ side.T).numpy() for side in (a - a.mean(0), b - b.mean(0))]

    def mean(count, first, second):
        picks = np.array([own for own in permutations(drawn, count) if len(set(own)) == count]).T
        return (kernels[0][tuple(picks[first])] * kernels[1][tuple(picks[second])]).mean()

    return mean(2, [0, 1], [0, 1]) - 2 * mean(3, [0, 1], [0, 2]) + mean(4, [0, 1], [2, 3])


def test_a_resample_leaves_out_the_pairs_of_a_row_and_its_copy(monkeypatch):
    a, b = layers(8, 4, 6).values()
    drawn = [0, 0, 0, 2, 3, 3, 5, 7]
    counts = torch.bincount(torch.tensor(drawn)).double().expand(20, -1)
    monkeypatch.setattr(bootstrap, "resamples", lambda *_: counts)
    expected = brute_hsic(a, b, drawn) / (brute_hsic(a, a, drawn) * brute_hsic(b, b, drawn)) ** 0.5
    close(th.compare_layers(a, b, bootstrap=20).lower, [[expected]])
    kept = pdist(np.array(drawn)[:, None]) > 0
    expected = spearmanr(*(pdist(side[drawn], "correlation")[kept] for side in (a, b)))[0]
    close(th.compare_layers(a, b, "rsa", bootstrap=20).upper, [[expected]])


@pytest.mark.parametrize("method", ["cka", "rsa"])
def test_intervals_cover_the_population_value(method):
    a, b = layers(2000, 10, 12).values()
    truth, samples = th.compare_layers(a, b, method), zip(a.split(50), b.split(50), strict=True)
    found = [th.compare_layers(*sample, method, bootstrap=200) for sample in samples]
    assert sum(bool(own.lower <= truth <= own.upper) for own in found) >= 34
    assert max(own.upper - own.lower for own in found) < 0.5


def test_what_is_undefined_is_named():
    x = layers(10, 4) | {"dead": torch.full((10, 3), 0.1)}
    for method, cause in (("cka", "all alike"), ("rsa", "row 0 is constant")):
        with pytest.warns(th.TorchhooksWarning, match=f"'dead' of `x`.*{cause}|equally far"):
            found = th.compare_layers(x, method=method)
        assert found.isnan().tolist() == [[False, True], [True, True]]
    with pytest.raises(th.InputError, match="CKA needs at least 4 rows, but there are 3"):
        th.compare_layers(torch.randn(3, 5))
    x["l0"][6, 1] = torch.nan
    with pytest.raises(th.InputError, match="values in 'l0' of `x`, first in row 6"):
        th.rdm(x)
    with pytest.warns(th.TorchhooksWarning, match="similarities"):
        th.rdm(torch.randn(5, 9).corrcoef())


def test_padding_is_never_a_feature(minilm, tmp_path):
    texts = ["a b"] * 32 + ["a b c"] * 8
    store = th.extract_activations(minilm, texts, "encoder", path=tmp_path / "s")
    for x in (store, th.read_activations(store)):
        with pytest.raises(th.InputError, match=r"differ in length.*'token_mean'"):
            th.compare_layers(x)


def test_unreadable_rows_are_left_out(resnet, photos, tmp_path):
    with pytest.warns(th.TorchhooksWarning):
        store = th.extract_activations(
            resnet,
            th.as_images(["no.png", *photos]),
            "layer4",
            path=tmp_path / "s",
            on_error="skip",
        )
    with pytest.warns(th.TorchhooksWarning, match=r"1 unreadable row.*no\.png"):
        found = th.rdm(store)
    assert found.row_names == photos
    close(found["layer4"], th.rdm(th.extract_activations(resnet, photos, "layer4"))["layer4"], 1e-5)


def test_too_many_rows_are_refused():
    with pytest.raises(th.SizeError, match="at most 5,000 rows, not 5,001"):
        th.compare_layers(torch.zeros(5001, 2), method="rsa")
    with pytest.raises(th.SizeError, match="at most 2,000 rows"):
        th.compare_layers(torch.zeros(2001, 2), bootstrap=100)
    with pytest.raises(th.SizeError, match="max_bytes"):
        th.rdm(torch.zeros(10**6, 2))


def test_hooks_and_rows_that_are_not_first():
    model, x = torch.nn.LSTM(3, 4), torch.randn(5, 12, 3)
    with th.hook_outputs([model]) as hooks:
        output = model(x)[0].detach()
    close(th.compare_layers(hooks, output.transpose(0, 1)), [[1]])
