"""attribution() on small models whose answers are known."""

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import torchhooks as th
from tiny import ids_of, tiny
from toys import Net, fingerprint, linear, rows, same

METHODS = ("integrated_gradients", "gradient", "gradient_x_input", "smoothgrad", "occlusion")
TEXTS = ["w1 w2 w3 w4", "w5", "w6 w7 w8 w9"]


def curved():
    return nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 2))


def classifier(name="bert"):
    model = tiny(name, "AutoModelForSequenceClassification", initializer_range=0.2, pad_token_id=0)
    return model.double()


@given(st.integers(2, 6), st.integers(1, 4), st.integers(0, 99))
@pytest.mark.parametrize("method", ["integrated_gradients", "occlusion"])
def test_a_linear_model_gives_its_coefficients_times_the_distance(method, count, width, seed):
    torch.manual_seed(seed)
    model, x, start = nn.Linear(width, 1), torch.randn(count, width), torch.randn(count, width)
    slope = model.weight.detach()
    for baseline, origin in [
        (None, x.mean(0)),
        (0.5, 0.5),
        (start, start),
        (start[0], start[0]),
        (start[:1].numpy(), start[0]),
    ]:
        same(th.attribution(model, x, method=method, baseline=baseline), slope * (x - origin))


def test_the_gradient_methods_on_a_linear_model():
    model, x = linear([[2, -3]]), torch.tensor([[1.0, 2], [3, 5]])
    same(th.attribution(model, x, method="gradient"), [[2, -3]] * 2)
    same(th.attribution(model, x, method="smoothgrad"), [[2, -3]] * 2)
    same(th.attribution(model, x, method="gradient_x_input"), [[2, -6], [6, -15]])
    same(th.attribution(model, x, method="gradient_x_input", baseline=1), [[0, -3], [4, -12]])


@pytest.mark.parametrize("method", METHODS)
def test_a_row_gets_what_it_gets_alone_and_the_model_is_left_alone(method):
    model, x = curved().train(), torch.randn(5, 3)
    model[0].requires_grad_(False)

    def explain(some, **options):
        torch.manual_seed(1)
        return th.attribution(model, some, method=method, baseline=0, **options)

    found, before = explain(x, batch_size=7), fingerprint(model)
    same(found, torch.cat([explain(row[None]) for row in x]))
    assert fingerprint(model) == before


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("name", ["bert", "roberta", "gpt2"])
def test_a_text_gets_what_it_gets_alone(method, name):
    model, steps = classifier(name), 24 if method == "smoothgrad" else None
    embeddings = next(n for n, m in model.named_modules() if m is model.get_input_embeddings())
    layer = embeddings if method in ("gradient", "smoothgrad") else None  # their sums are zero

    def explain(texts):
        torch.manual_seed(1)
        return th.attribution(model, texts, 1, method, layer, steps=steps)

    found = explain(TEXTS)
    assert found.shape[:2] == (3, 6)
    assert found[1, 3:].isnan().all()
    same(found[1:2, :3], explain(TEXTS[1:2]))
    same(found[2:], explain(TEXTS[2:]))
    assert [token.token for token in th.token_table(found)[6:9]] == ["[CLS]", "w5", "[SEP]"]
    assert th.axes(found)[layer or "(model)"] == ("row", "token", "feature")[: found.ndim]


def test_a_texts_baseline_keeps_its_special_tokens():
    model = classifier()
    found = th.attribution(model, TEXTS[:1], 0)
    assert "padding token [PAD]" in found.baseline
    assert found[0, 0] == found[0, -1] == 0
    empty = ids_of("[PAD] " * 4)
    same(found.baseline_score, model(empty).logits[:, 0].detach())
    same(found.sum(1), found.score - found.baseline_score, rtol=0.01, atol=0)
    for baseline in ("w9", "w9 w9 w9 w9", int(ids_of("w9")[0, 1])):
        other = th.attribution(model, TEXTS[:1], 0, baseline=baseline)
        same(other.baseline_score, model(ids_of("w9 " * 4)).logits[:, 0].detach())
    with pytest.raises(th.InputError, match="as many tokens"):
        th.attribution(model, TEXTS, baseline="w1 w2")


def test_padding_that_the_user_made_is_held_and_marked():
    model, ids = classifier(), torch.cat([ids_of("w1 w2 w3"), ids_of("w4 w5 w6")])
    mask = torch.tensor([[1] * 5, [1, 1, 1, 0, 0]])
    found = th.attribution(model, {"input_ids": ids, "attention_mask": mask}, 0)
    assert found[1, 3:].isnan().all()
    same(found[1:, :3], th.attribution(model, {"input_ids": ids[1:, :3]}, 0))


def test_a_language_model_is_read_at_its_positions():
    model = tiny("gpt2", "AutoModelForCausalLM").double()
    ids = ids_of(TEXTS[0])
    vectors = model.transformer.wte(ids).detach().requires_grad_()
    logits = model(inputs_embeds=vectors).logits[0, 2]
    first, second = ids_of("w7 w8")[0, 1:3]
    slope = torch.autograd.grad(logits[first] - logits[second], vectors)[0]
    found = th.attribution(model, TEXTS[:1], th.versus("w7", "w8"), "gradient_x_input", positions=2)
    same(found, (slope * vectors).sum(2).detach())
    assert found.label == ["w7 versus w8"]


def test_a_decoders_text_is_held_though_it_shares_the_embedding():
    model = tiny("t5", "AutoModelForSeq2SeqLM").double()
    found = th.attribution(model, th.as_texts(TEXTS[:1], decoder=["w3 w4"]))
    assert found.shape == (1, 6)
    same(found.sum(1), found.score - found.baseline_score, rtol=0.01, atol=0)


def test_steps_are_doubled_for_the_rows_that_need_it():
    model = Net(lambda m, x: torch.tanh(40 * (x - 0.3)))
    found = th.attribution(model, rows(0.01, 3), baseline=0)
    assert found.steps[0] == 32 < found.steps[1]
    same(found[1], [2], rtol=0.01, atol=0)
    with pytest.warns(th.TorchhooksWarning, match=r"In 1 row .*: 1 \(.*Raise `steps`"):
        th.attribution(model, rows(0.01, 3), baseline=0, steps=4)


def test_a_row_that_never_adds_up_is_named():
    model = Net(lambda m, x: x + (x > 1))
    with pytest.warns(th.TorchhooksWarning, match=r"1 \(33.3%\)"):
        found = th.attribution(model, rows(0.5, 2), baseline=0)
    assert found.steps.tolist() == [32, 512]


def test_smoothgrad_averages_over_noise_of_the_stated_size():
    """The mean gradient of the cube is 3 (x^2 + sd^2)."""
    model, x = Net(lambda m, x: x.pow(3).sum(1)), torch.tensor([[0.0, 2]])
    found = th.attribution(model, x, method="smoothgrad", steps=4000, noise=0.5)
    same(found, [[3, 15]], rtol=0.06, atol=0)


def test_occlusion_needs_no_gradient():
    model = Net(lambda m, x: torch.as_tensor((x.detach().numpy() > 0.5).sum(1)))
    x = torch.tensor([[1.0, 0, 1]])
    same(th.attribution(model, x, method="occlusion", baseline=0), [[1, 0, 1]])
    with pytest.raises(th.CaptureError, match="occlusion"):
        th.attribution(model, x, baseline=0)


def test_windows_take_the_channels_whole_wherever_they_are():
    conv = nn.Conv2d(3, 1, 1)
    first = Net(lambda m, x: m.conv(x).square().sum((1, 2, 3)), conv=conv)
    last = Net(lambda m, x: m.first(x.permute(0, 3, 1, 2)), first=first)
    x = torch.randn(2, 3, 4, 6)
    found = th.attribution(first, x, method="occlusion", window=(2, 3))
    same(found[:, 0], found[:, 2])
    turned = th.attribution(last, x.permute(0, 2, 3, 1), method="occlusion", window=(2, 3))
    same(turned.permute(0, 3, 1, 2), found)
    same(turned.image, found.image)
    assert th.axes(turned)["(model)"] == ("row", "height", "width", "channel")


@pytest.mark.parametrize("method", ["integrated_gradients", "occlusion"])
@pytest.mark.parametrize("dtype", [torch.int64, torch.float32])
def test_a_category_is_compared_with_its_mean_vector(method, dtype):
    model = Net(
        lambda m, x: m.second(x[:, 0].long()) + m.both(x[:, [2, 1]].long() + 1).sum(1),
        second=nn.Embedding(4, 1),
        both=nn.Embedding(5, 1),
    )
    x = torch.tensor([[0, 1, 3], [2, 1, 0], [3, 2, 0]])
    effects = torch.cat([model.second(x[:, :1]), model.both(x[:, 1:] + 1)], 1)[..., 0].detach()
    same(th.attribution(model, x.to(dtype), method=method), effects - effects.mean(0))


def test_a_table_may_mix_categories_and_measurements():
    model = Net(lambda m, x: m.kind(x[:, 1].long())[:, 0] + 2 * x[:, 0], kind=nn.Embedding(3, 1))
    x = pd.DataFrame({"size": [1.0, 2, 6], "kind": [0, 2, 2]}, index=["a", "b", "c"])
    effects = model.kind.weight.detach()[[0, 2, 2], 0]
    found = th.attribution(model, x)
    same(found, torch.stack([torch.tensor([-4.0, -2, 6]), effects - effects.mean()], 1))
    assert (found.columns, found.row_names) == (["size", "kind"], ["a", "b", "c"])
    same(th.attribution(model, x, baseline=x.iloc[:1, ::-1])[:, 0], [0, 2, 10])


def test_a_plain_sequence_model_is_compared_with_its_padding_id():
    words = nn.Embedding(9, 1, padding_idx=3)
    model = Net(lambda m, x: m.words(x.T).sum(0), words=words)
    x = torch.tensor([[1, 2, 5], [4, 0, 3]])
    same(th.attribution(model, x), words(x)[..., 0].detach())


def test_ids_without_a_vector_each_can_only_be_occluded():
    model = nn.EmbeddingBag(5, 1, mode="sum")
    x, weight = torch.tensor([[1, 2], [3, 4]]), model.weight.detach()[:, 0]
    with pytest.raises(th.InputError, match="occlusion"):
        th.attribution(model, x, baseline=0)
    same(th.attribution(model, x, method="occlusion", baseline=0), weight[x] - weight[0])


def test_several_inputs_give_a_result_each():
    model = Net(lambda m, a, b, mask: (2 * a.sum(1) - b.sum(1)) * mask[:, 0])
    x = {"a": torch.ones(2, 2), "b": torch.ones(2, 1), "mask": torch.ones(2, 1)}
    found = th.attribution(model, x, baseline=0)
    assert list(found) == ["a", "b"]
    same(found["a"], [[2, 2]] * 2)
    same(found["b"], [[-1]] * 2)
    with pytest.warns(th.TorchhooksWarning, match="no gradient at 'b'"):
        th.attribution(Net(lambda m, a, b, mask: a.sum(1)), x, method="gradient")


@pytest.mark.parametrize("method", ["integrated_gradients", "occlusion"])
def test_a_layers_units_are_compared_with_their_values_at_the_baseline(method):
    model, x = nn.Sequential(*curved()[:2], nn.ReLU(True), nn.Linear(8, 1)), torch.randn(4, 3)
    found = th.attribution(model, x, method=method, layer="3:input")
    expected = model[3].weight * (model[:3](x) - model[:3](x.mean(0)))
    same(found, expected.detach())
    assert th.axes(found) == {"3:input": ("row", "feature")}


def test_a_layer_must_name_one_call():
    model = Net(lambda m, x: m.twice(m.twice(x)), twice=linear([[3]]))
    with pytest.raises(th.ArgumentError, match="'twice#1', 'twice#2'"):
        th.attribution(model, rows(1, 2), layer="twice")
    same(th.attribution(model, rows(1, 2), method="gradient", layer="twice#1"), [[3], [3]])


def test_edits_apply_and_watchers_see_nothing():
    model, x = nn.Sequential(linear([[1, 0], [0, 1]]), linear([[2, 3]])), torch.ones(2, 2)
    with th.hook_ablate(model, "0", [0]), th.Recorder(model, "0") as recorder:
        same(th.attribution(model, x, baseline=0), [[0, 3]] * 2)
    assert th.n_samples(recorder) == {"0": 0}
    with pytest.raises(th.ArgumentError, match="mixes"), th.hook_ablate(model, "0", value="mean"):
        th.attribution(model, x)


def test_sounds_are_compared_with_silence():
    model = nn.Sequential(nn.Conv1d(1, 1, 1, bias=False), nn.AdaptiveAvgPool1d(1), nn.Flatten())
    found = th.attribution(model, th.as_sounds([np.ones(4), np.ones(2)], rate=8))
    weight = model[0].weight.item()
    same(found[:, 0], [[weight / 4] * 4, [weight / 2] * 2 + [torch.nan] * 2], equal_nan=True)
    assert (found.baseline, found.rate) == ("silence", 8)


def test_passes_stay_small_however_many_the_steps():
    seen = []
    model = Net(lambda m, x: (seen.append(len(x)), x.flatten(1).sum(1))[1])
    th.attribution(model, torch.ones(2, 3, 300, 300), steps=50)
    assert max(seen) == 3


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"method": "shap"}, th.ArgumentError, "one of"),
        ({"steps": 10**6}, th.ArgumentError, "at most 4096"),
        ({"noise": -1}, th.ArgumentError, "noise"),
        ({"baseline": float("nan")}, th.ArgumentError, "finite"),
        ({"baseline": torch.zeros(3, 3)}, th.InputError, "`baseline` has 3"),
        ({"baseline": torch.zeros(1, 2)}, th.InputError, "rows of 3, but `baseline` has rows of 2"),
        ({"method": "occlusion", "window": (1, 1)}, th.ArgumentError, "2 numbers"),
        ({"method": "occlusion", "stride": 2}, th.ArgumentError, "left out"),
        ({"max_bytes": 8}, th.SizeError, "max_bytes"),
    ],
)
def test_bad_arguments(options, error, words):
    with pytest.raises(error, match=words):
        th.attribution(curved(), torch.randn(2, 3), **options)


def test_one_row_has_no_column_means():
    with pytest.raises(th.InputError, match="only one row"):
        th.attribution(curved(), torch.randn(1, 3))


def test_slopes_that_a_layer_norm_cancels_are_pointed_out():
    model = nn.Sequential(nn.Embedding(9, 8), nn.LayerNorm(8), nn.Flatten(), nn.Linear(24, 2))
    ids = torch.tensor([[1, 2, 3], [4, 5, 6]])
    with pytest.warns(th.TorchhooksWarning, match="rounding error"):
        th.attribution(model, ids, 0, "gradient")
    assert th.attribution(model, ids, 0, "gradient", layer="0").abs().max() > 0.01
