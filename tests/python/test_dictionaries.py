"""A dictionary's features as an address, and fitting and ranking them, against plain torch."""

import copy
from contextlib import contextmanager
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torchhooks as th
from battery import ANSWER, SUBJECTS, TEXTS
from tiny import ids_of, tiny
from torchhooks.analyses.dictionaries import training, vectors
from torchhooks.representations.given import one_layer
from toys import exact_dictionary, on_output

LAYER = "model.layers.0"
FEATURES = f"{LAYER}:features"


@pytest.fixture(scope="module")
def model():
    return SUBJECTS["causal"].make()


def encoded(dictionary, x):
    scores = (x @ dictionary.encoder + dictionary.encoder_bias).relu()
    return scores * (scores >= scores.sort(descending=True).values[..., dictionary.k - 1, None])


@contextmanager
def by_hand(module, dictionary, change, axis=-1):
    def hook(output):
        features = encoded(dictionary, output.movedim(axis, -1))
        return output + ((change(features) - features) @ dictionary.decoder).movedim(-1, axis)

    with module.register_forward_hook(on_output(hook)):
        yield


def test_features_are_read_with_their_padding_and_change_nothing(model):
    dictionary, plain = exact_dictionary(32, k=20), th.run_model(model, TEXTS).logits
    gradients = th.layer_gradients(model, TEXTS, "model.embed_tokens", ANSWER)
    with th.hook_dictionary(model, LAYER, dictionary):
        found = th.extract_activations(model, TEXTS, [LAYER, FEATURES])
        with (
            th.hook_outputs(model, layers=FEATURES) as hooks,
            th.hook_edit(model, FEATURES, lambda f: f),
        ):
            assert torch.equal(th.run_model(model, TEXTS).logits, plain)
        assert_close(th.activations(hooks)[FEATURES][1], found[FEATURES][1])
        both = th.layer_gradients(model, TEXTS, ["model.embed_tokens", LAYER, FEATURES], ANSWER)
    assert_close(found[FEATURES], encoded(dictionary, found[LAYER]), equal_nan=True)
    assert th.axes(found)[FEATURES] == ("row", "token", "feature")
    assert_close(both["model.embed_tokens"], gradients["model.embed_tokens"], equal_nan=True)
    assert_close(both[FEATURES], both[LAYER] @ dictionary.decoder.T, equal_nan=True)
    assert not th.list_hooks(model)


def test_edits_of_features_compose_and_come_after_the_layers_own(model):
    dictionary, ids = exact_dictionary(32, k=20), ids_of(TEXTS[1])
    push, shift = torch.eye(64)[5] * 2, torch.randn(32)

    def change(features):
        return features.index_fill(-1, torch.arange(10), 0) + push

    def score_and_gradient():
        score = model(ids).logits[0, -1, ANSWER]
        return score, *torch.autograd.grad(score, model.model.embed_tokens.weight)

    with th.hook_steer(model, LAYER, shift), by_hand(model.model.layers[0], dictionary, change):
        expected = score_and_gradient()
    with (
        th.hook_dictionary(model, LAYER, dictionary),
        th.hook_ablate(model, FEATURES, range(10), "feature"),
        th.hook_steer(model, FEATURES, push),
        th.hook_steer(model, LAYER, shift),
    ):
        assert_close(score_and_gradient(), expected, atol=1e-4, rtol=1e-4)
        first = th.extract_activations(model, TEXTS[1], FEATURES)[FEATURES][0, :, :10]
    assert_close(first, push[:10].expand_as(first))


@pytest.mark.parametrize("part", ["", ":input"])
def test_sweeps_and_attributions_work_on_the_channels_of_maps(part):
    model, x, dictionary = SUBJECTS["cnn"].make().eval(), SUBJECTS["cnn"].x, exact_dictionary(4, 3)
    layer = "3" if part else "2"  # the same value
    expected = []
    for feature in range(8):
        with by_hand(model[2], dictionary, lambda f, n=feature: f * (torch.arange(8) != n), 1):
            expected.append(model(x)[:, 1].mean().item())
    with th.hook_dictionary(model, layer + part, dictionary):
        cells = th.patch_sweep(model, x, 1, f"{layer}:features", by="channel", ablate="zero")
        found = th.attribution(model, x, 1, "gradient_x_input", f"{layer}:features", baseline=0)
        features, at_zero = (
            th.extract_activations(model, v, f"{layer}:features") for v in (x, 0 * x)
        )
    assert [cell["score"] for cell in cells] == pytest.approx(expected, abs=1e-6)
    gradient = th.layer_gradients(model, x, "2", 1)["2"]
    change = features[f"{layer}:features"] - at_zero[f"{layer}:features"]
    assert_close(found, change * torch.einsum("rchw,fc->rfhw", gradient, dictionary.decoder))


def test_features_keep_to_time_first_rows_half_precision_and_checkpoints():
    layer = nn.TransformerEncoderLayer(8, 2, 16).eval()
    x, dictionary = torch.randn(5, 3, 8), exact_dictionary(8, 6)
    with th.hook_dictionary(layer, "norm1", dictionary):
        found = th.extract_activations(layer, th.as_rows(x, 1), ["norm1", "norm1:features"])
    assert_close(found["norm1:features"], encoded(dictionary, found["norm1"]))
    half = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 2)).bfloat16()
    plain = th.run_model(half, x[0])
    with th.hook_dictionary(half, "0", dictionary), th.hook_edit(half, "0:features", torch.clone):
        assert torch.equal(th.run_model(half, x[0]), plain)
    model, rows = half.float(), x[0].requires_grad_()
    with th.hook_dictionary(model, "0", dictionary), th.hook_ablate(model, "0:features", [1, 2]):
        outputs = model(rows), checkpoint(model, rows, use_reentrant=False)
    assert_close(*(torch.autograd.grad(output.sum(), rows) for output in outputs))


def test_torchs_nested_tensors_keep_their_padding_and_autocast_rounds_no_feature():
    class Encoder(nn.TransformerEncoder):
        def forward(self, x, pad):
            return super().forward(x, src_key_padding_mask=pad)

    model = Encoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2).eval()
    x = {"x": torch.randn(2, 6, 8), "pad": torch.arange(6) >= torch.tensor([[5], [2]])}
    dictionary, both = exact_dictionary(8, 6), ["layers.0", "layers.0:features"]
    with th.hook_dictionary(model, "layers.0", dictionary):
        own, features = th.extract_activations(model, x, both).values()
    assert_close(features, encoded(dictionary, own), equal_nan=True)
    with th.hook_ablate(model, "layers.0", positions=-1):
        assert not th.extract_activations(model, x, "layers.0")["layers.0"][1, 1].any()
    with torch.autocast("cpu"):
        found = dictionary.encode(x["x"] + 50)
    assert_close(found, encoded(dictionary, x["x"] + 50))


def test_a_wrong_or_missing_dictionary_is_named(model, tmp_path):
    with pytest.raises(th.LayerError, match="until hook_dictionary"):
        th.hook_ablate(model, FEATURES)
    wide = th.hook_dictionary(model, LAYER, exact_dictionary(48))
    with wide, pytest.raises(th.ShapeError, match=r"width 48, but .* has 32 features"):
        th.run_model(model, TEXTS)
    poor = th.hook_dictionary(model, LAYER, exact_dictionary(32, k=1))
    with poor, pytest.warns(th.TorchhooksWarning, match="probably fitted to another layer"):
        th.run_model(model, TEXTS)
    elsewhere = replace(exact_dictionary(32), layer="model.layers.1")
    with pytest.warns(th.TorchhooksWarning, match=r"fitted to 'model\.layers\.1'"):
        th.hook_dictionary(model, LAYER, elsewhere).remove()
    with th.hook_dictionary(model, LAYER, exact_dictionary(32)) as hook:
        with pytest.raises(th.LayerError, match="already"):
            th.hook_dictionary(model, LAYER, exact_dictionary(32))
        with pytest.raises(th.ArgumentError, match="gradient there is zero"):
            th.layer_gradients(model, TEXTS, FEATURES, th.target_kl())
        with pytest.raises(th.LayerError, match="features of a whole block"):
            th.patch_sweep(model, TEXTS, ANSWER, FEATURES, ablate="zero", to="output")
        assert not th.list_hooks(copy.deepcopy(model))
        th.extract_activations(model, TEXTS, FEATURES, path=tmp_path)
        hook.pause()
        with pytest.raises(th.CaptureError, match="paused"), th.hook_ablate(model, FEATURES):
            th.run_model(model, TEXTS)
    other = th.hook_dictionary(model, LAYER, exact_dictionary(32, k=30))
    with other, pytest.raises(th.StoreError, match="another set of edits"):
        th.extract_activations(model, TEXTS, FEATURES, path=tmp_path)


# Fitting


def test_the_sparse_gradients_are_those_of_autograd():
    x = torch.randn(40, 6, dtype=torch.float64)
    weights = [torch.randn(shape, dtype=torch.float64) for shape in ((9, 6), (9, 6), (9,), (6,))]
    found, _, firings = training.sparse_gradients(x, weights, 4)
    encoder, decoder, encoder_bias, decoder_bias = (w.requires_grad_() for w in weights)
    scores = (x @ encoder.T + encoder_bias).relu()
    features = scores * (scores >= scores.topk(4).values[:, -1:])
    loss = (features @ decoder + decoder_bias - x).square().sum(1).mean() / 2
    assert_close(found, list(torch.autograd.grad(loss, weights)))
    assert_close(firings, (features > 0).sum(0).double())


def test_planted_atoms_are_found_at_any_scale_and_offset():
    atoms = nn.functional.normalize(torch.randn(48, 32))
    chosen = torch.rand(21_000, 48).argsort(1)[:, :3]
    x = 300 * (atoms[chosen] * (0.5 + torch.rand(21_000, 3, 1))).sum(1) + 1000
    found = th.fit_dictionary({"x": x[:20_000]}, "x", 64, 3, 30)
    assert ((atoms @ found.decoder.T).amax(1) > 0.9).double().mean() > 0.9
    new = x[20_000:]
    errors = encoded(found, new) @ found.decoder + found.decoder_bias - new
    assert found.explained == pytest.approx(
        float(1 - errors.square().mean() / new.var(0).mean()), abs=0.01
    )
    assert found.dead == (encoded(found, x[:20_000]).amax(0) == 0).double().mean()


def test_fitting_repeats_and_ignores_padding_and_first_tokens(model, tmp_path):
    texts = [" ".join(f"w{n}" for n in torch.randint(40, (2 + row % 7,))) for row in range(70)]
    found = th.extract_activations(model, texts, LAYER)
    spoilt = copy.deepcopy(found)
    spoilt[LAYER][:, 0] = 1e6

    def fitted(x):
        th.set_seed(1)
        return th.fit_dictionary(x, LAYER, 40, 4, 3)

    assert torch.equal(fitted(found).encoder, fitted(spoilt).encoder)
    store = th.write_activations(spoilt, tmp_path)
    assert fitted(store).explained == pytest.approx(fitted(found).explained, abs=0.05)
    spoilt[LAYER][3, 1, 0] = torch.inf
    with pytest.raises(th.InputError, match="missing or infinite"):
        fitted(spoilt)
    with pytest.raises(th.InputError, match="nothing to fit"):
        fitted({LAYER: torch.ones(50, 8)})


def test_first_tokens_and_padding_are_known_in_hooks_and_after_left_padding(model):
    with th.hook_outputs(model, layers=LAYER) as hooks:
        th.run_model(model, TEXTS)
    ids = th.model_input(model, TEXTS)
    left = th.extract_activations(model, {n: v.flip(1) for n, v in ids.items()}, LAYER)
    count = int(ids["attention_mask"].sum()) - len(TEXTS)
    for x in (hooks, left):
        assert len(one_layer(x, LAYER).vectors(torch.arange(3), 2)) == count
        assert len(th.top_rows(x, LAYER, 0, 99, per="token", skip_first=True)) == count


def test_a_store_is_shuffled_across_its_parts_and_each_vector_comes_once(tmp_path, monkeypatch):
    monkeypatch.setattr(vectors, "_BUFFER_BYTES", 4 * 2 * 1024)
    numbers = torch.arange(4000.0)[:, None].repeat(1, 2)
    layer = one_layer(th.write_activations({"x": numbers}, tmp_path), "x")
    batches = list(vectors.Vectors(layer, 1, layer.order).shuffled(32, torch.Generator()))
    assert torch.equal(torch.cat(batches).sort(0).values, numbers)
    assert min(len((batch // layer.rows_per_part).unique()) for batch in batches) > 5


# Ranking


@given(st.integers(0, 10**6), st.integers(1, 12), st.booleans())
def test_the_strongest_tokens_are_those_of_a_full_sort(seed, n, skip_first):
    generator = torch.Generator().manual_seed(seed)
    values = torch.randint(-2, 5, (7, 4, 3), generator=generator).float()  # with many ties
    values[torch.arange(4) > torch.randint(4, (7, 1), generator=generator)] = torch.nan
    x = th.Activations({"x": values})
    x.axis_names = {"x": ("row", "token", "feature")}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("torchhooks.representations.representation.BLOCK_BYTES", 800)
        found = th.top_rows(x, "x", n=n, per="token", skip_first=skip_first)
    for unit in range(3):
        places = (~values[..., unit].isnan()).nonzero().tolist()
        ranked = sorted((-float(values[r, p, unit]), r, p) for r, p in places if p >= skip_first)
        assert [(-t.value, t.row, t.position) for t in found if t.unit == unit] == ranked[:n]
    for line, context in zip(found, found.context, strict=True):
        own, start = context[10 - line.position :][:4], int(skip_first)
        assert_close(own[start:], values[line.row, start:, line.unit].double(), equal_nan=True)


@pytest.mark.parametrize("per", ["row", "token"])
def test_a_store_is_ranked_by_features_that_were_never_stored(model, tmp_path, per):
    dictionary = exact_dictionary(32, k=16)
    store = th.extract_activations(model, TEXTS, LAYER, path=tmp_path)
    with th.hook_dictionary(model, LAYER, dictionary):
        dense = th.top_rows(th.extract_activations(model, TEXTS, FEATURES), FEATURES, n=4, per=per)
    found = th.top_rows(store, LAYER, n=4, per=per, dictionary=dictionary)
    fired = [line for line in dense if line.value > 0]
    assert [line._replace(value=0) for line in found] == [t._replace(value=0) for t in fired]
    assert [line.value for line in found] == pytest.approx([t.value for t in fired], abs=1e-5)
    with pytest.raises(th.ShapeError, match="width 8"):
        th.top_rows(store, LAYER, dictionary=exact_dictionary(8))


def test_a_unit_is_placed_on_its_map_or_among_its_patches():
    maps = th.extract_activations(SUBJECTS["cnn"].make(), SUBJECTS["cnn"].larger, "0")
    for per in ("row", "token"):
        found = th.top_rows(maps, "0", n=2, per=per)
        for line, (down, across) in zip(found, found.cells.long(), strict=True):
            assert maps["0"][line.row, line.unit, down, across] == line.value
    vit = tiny("vit", image_size=8, patch_size=4)
    patches = th.extract_activations(vit, torch.randn(2, 3, 8, 8), "layernorm")
    found = th.top_rows(patches, "layernorm", 0, 10, per="token")
    cells = {line.position: cell.tolist() for line, cell in zip(found, found.cells, strict=True)}
    assert found.grid == (2, 2)
    assert (cells[2], cells[3]) == ([0, 1], [1, 0])
    assert all(map(torch.isnan, torch.tensor(cells[0])))
