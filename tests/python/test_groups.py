"""Attributions by group, Shapley values, backgrounds and deletion curves."""

import io
import itertools
import math
from contextlib import redirect_stderr

import numpy as np
import pandas as pd
import pytest
import torch
from captum.attr import ShapleyValues
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import torchhooks as th
from battery import ANSWER, SUBJECTS, TEXTS

CLOSE = {"atol": 1e-5, "rtol": 1e-4, "equal_nan": True}


def network(width):
    return nn.Sequential(nn.Linear(width, 8), nn.Tanh(), nn.Linear(8, 2))


def by_enumeration(score, row, baseline, groups):
    """The mean over every order in which the groups can be put in."""
    totals = torch.zeros(max(groups) + 1)
    orders = list(itertools.permutations(range(len(totals))))
    for order in orders:
        current = baseline
        for group in order:
            after = row.where(torch.tensor(groups) == group, current)
            totals[group] += float(score(after) - score(current))
            current = after
    return totals / len(orders)


@settings(max_examples=10)
@given(st.permutations([0, 0, 1, 2, 2, 3]), st.integers(1, 3))
def test_shapley_values_are_the_mean_over_all_orders_and_the_background(groups, count):
    model, x, background = network(6), torch.randn(2, 6), torch.randn(count, 6)
    x[1, 3:] = background[0, 3:]  # so that a group may equal its baseline
    found = th.attribution(model, x, 1, "shapley", by=groups, background=background)
    with torch.no_grad():
        expected = [
            sum(by_enumeration(lambda v: model(v)[1], row, base, groups) for base in background)
            for row in x
        ]
    assert_close(found, torch.stack(expected) / count, **CLOSE)
    assert_close(found.sum(1), found.score - found.baseline_score, **CLOSE)
    assert not found.se.any()


def test_regions_of_pictures_agree_with_captum():
    model, x = SUBJECTS["cnn"].make().eval(), SUBJECTS["cnn"].x
    regions = torch.arange(4).view(2, 2).repeat_interleave(3, 0).repeat_interleave(3, 1)
    theirs = ShapleyValues(model).attribute(x, 0, 1, feature_mask=regions[None, None])
    found = th.attribution(model, x, 1, "shapley", by=regions)
    assert_close(found, theirs[:, 0, ::3, ::3].flatten(1), **CLOSE)


def test_sampled_values_add_up_and_their_errors_are_right():
    model, x = network(11), 2 * torch.randn(1, 11)
    masks = (torch.arange(2048)[:, None] >> torch.arange(11)) % 2
    scores, sizes = model(x * masks)[:, 0].detach(), masks.sum(1)
    weights = torch.tensor([1 / (11 * math.comb(10, n)) for n in range(11)])
    exact = torch.stack(
        [((scores[has] - scores[~has]) * weights[sizes[~has]]).sum() for has in masks.T.bool()]
    )
    runs = [th.attribution(model, x, 0, "shapley", baseline=0) for _ in range(20)]
    assert_close(runs[0].sum(1), runs[0].score - runs[0].baseline_score, **CLOSE)
    assert 0.8 < torch.cat([(run - exact) / run.se for run in runs]).std() < 1.25
    rows = torch.cat([torch.randn(2, 11), x])

    def seeded(rows):
        th.set_seed(1)
        return th.attribution(model, rows, 0, "shapley", background=torch.eye(11)[:3], steps=4)

    assert_close(seeded(rows)[2:], seeded(x), **CLOSE)


def test_only_the_channel_with_the_signal_counts():
    model, x = nn.Sequential(nn.Conv1d(3, 2, 9), nn.Flatten()), torch.zeros(2, 3, 9)
    x[:, 1] = torch.randn(2, 9)
    expected = torch.zeros(2, 3)
    expected[:, 1] = x[:, 1] @ model[0].weight[0, 1].detach()
    for method in ("occlusion", "shapley", "integrated_gradients", "gradient_x_input"):
        found = th.attribution(model, x, 0, method, by="channel")
        assert_close(found, expected, **CLOSE)
    found = th.attribution(model, x, th.versus(1, 0), "occlusion", by=["front", "back", None])
    assert (found.columns, found.label[0]) == (["front", "back"], "position 1 versus position 0")
    with pytest.raises(th.ArgumentError, match=r"axes \[row, channel, \?\]"):
        th.attribution(model, x, 0, by="time")


@pytest.mark.parametrize("method", ["integrated_gradients", "shapley", "occlusion"])
def test_an_element_without_a_group_stays_as_it_is(method):
    options = {"by": ["a", None], "baseline": 0}
    x = torch.tensor([[2.0, 3.0]])
    found = th.attribution(nn.Identity(), x, lambda x: x.prod(1), method, **options)
    assert_close(found, torch.tensor([[6.0]]))


def test_words_are_summed_or_removed_whole(narrow_gpt2):
    model, texts = narrow_gpt2, ["An unwatchable Señor film", "Fine"]
    ids = th.model_input(model, texts[0])["input_ids"]
    words = torch.tensor([t.word for t in th.token_table(th.model_input(model, texts[0]))])
    by_token, by_word = (
        th.attribution(model, texts, ANSWER, "gradient_x_input", by=by) for by in (None, "word")
    )
    assert by_word.words == [["An", "unwatchable", "Señor", "film"], ["Fine"]]
    assert_close(by_word[0], torch.zeros(4).index_add(0, words, by_token[0]))
    assert by_word[1, 1:].isnan().all()
    removed = torch.cat([ids, ids.where(words != torch.arange(4)[:, None], 50256)])
    scores = model(removed).logits[:, -1, ANSWER].detach()
    found = th.attribution(model, texts[0], ANSWER, "occlusion", by="word")
    assert_close(found[0], scores[0] - scores[1:], atol=1e-4, rtol=1e-4)
    assert found.read_at.tolist() == [[0] * (len(words) - 1) + [1]]
    with pytest.warns(th.TorchhooksWarning, match="Set `norm`"):
        th.attribution(model, texts[0], ANSWER, "gradient")
    slopes = th.layer_gradients(model, texts[0], "transformer.wte", ANSWER)["transformer.wte"]
    found = th.attribution(model, texts[0], ANSWER, "gradient", norm=True)
    assert_close(found, slopes.norm(dim=2), **CLOSE)


def test_a_learners_factors_meet_the_rows_of_a_background():
    from fastai.tabular.all import Categorify, TabularDataLoaders, tabular_learner

    table = pd.DataFrame({"y": np.arange(12.0), "kind": [*"abc"] * 4, "size": np.arange(12) / 6})
    options = {"cat_names": ["kind"], "cont_names": ["size"], "y_names": "y", "bs": 4}
    learn = tabular_learner(TabularDataLoaders.from_df(table, procs=[Categorify], **options), [5])
    rows, background = table[:2], table[[*table][::-1]][3:6]

    def score(kind, size):
        mixed = pd.DataFrame({"kind": [*kind], "size": [*size]})
        return th.run_model(learn, mixed).mean()

    found = th.attribution(learn, rows, method="shapley", background=background)
    kind, size = [rows["kind"][1]] * 3, [rows["size"][1]] * 3
    alone = score(kind, background["size"]) - score(background["kind"], background["size"])
    last = score(kind, size) - score(background["kind"], size)
    assert_close(found[1, 0], (alone + last) / 2, **CLOSE)
    each = [th.attribution(learn, rows, baseline=background[n : n + 1]) for n in range(3)]
    assert_close(th.attribution(learn, rows, background=background), sum(each) / 3, **CLOSE)
    curves = th.check_attribution(learn, rows, {"shapley": found}, steps=2)
    assert curves[2].score == pytest.approx(float(found.baseline_score[0]), abs=1e-5)


def test_what_is_too_much_or_unclear_is_refused():
    model, x = network(1100), torch.randn(2, 1100)
    for options, cause in (
        ({}, "at most 1,000 groups"),
        ({"by": np.arange(1100) // 2, "steps": 4096}, "passes for one row"),
        ({"baseline": 0, "background": x}, "not both"),
        ({"by": [1, 2]}, "`by` has shape 2"),
        ({"window": 3}, "no `window`"),
    ):
        with pytest.raises(th.ArgumentError, match=cause):
            th.attribution(model, x, 0, "shapley", **options)


def test_the_progress_bar_says_why_steps_are_doubled():
    class Steep(nn.Module):
        def forward(self, x):
            return (60 * (x - 0.5)).tanh().sum(1)

    with redirect_stderr(io.StringIO()) as shown:
        th.attribution(Steep(), torch.ones(1, 2), baseline=0, progress=True)
    assert "doubling to 64 steps; set `steps`" in shown.getvalue()


# Deletion


def test_deletion_follows_each_map_with_a_pixels_channels_together():
    model, x = SUBJECTS["cnn"].make().eval(), SUBJECTS["cnn"].x
    maps = {"given": torch.randn(3, 6, 6), "ours": th.attribution(model, x, 1, baseline=0.5)}
    found = th.check_attribution(model, x, maps, steps=4)
    curves = torch.tensor([line.score for line in found]).view(3, 3, 5)
    for curve, values in zip(curves, (maps["given"], maps["ours"].sum(1)), strict=False):
        ranks = values.flatten(1).neg().argsort(1).argsort(1).view(3, 1, 6, 6)
        expected = [model(x.where(ranks >= 9 * step, 0.5))[:, 1] for step in range(5)]
        assert_close(curve, torch.stack(expected, 1).detach())
    assert_close(curves[2, :, ::4], curves[0, :, ::4])
    areas = (curves[..., 1:] + curves[..., :-1]).mean(2) / 2
    assert [line["area"] for line in found.areas] == pytest.approx(areas.mean(1).tolist(), abs=1e-6)
    assert found.areas[1]["se"] == pytest.approx(float(areas[1].std() / 3**0.5), abs=1e-6)
    with pytest.warns(th.TorchhooksWarning, match="'ours' explains another score"):
        th.check_attribution(model, x, maps, 2)
    halves = torch.arange(6).expand(6, 6) // 3
    found = th.check_attribution(model, x, maps, steps=2, by=halves)
    either = [float(model(x.where(halves != half, 0.5))[0, 1]) for half in (0, 1)]
    assert min(abs(found[-8].score - score) for score in either) < 1e-6  # of the random order


def test_deletion_follows_what_a_class_map_explains_or_says_that_it_does_not():
    model = nn.Sequential(nn.Conv2d(1, 1, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    model[0].weight.data.fill_(-1), model[0].bias.data.zero_()
    x = torch.rand(2, 1, 4, 4)
    found = th.check_attribution(model, x, {"map": th.grad_cam(model, x, "0")})
    assert found.areas[0]["gain"] > 0 < found[0].score  # the negative class is followed
    model, x = SUBJECTS["cnn"].make(), SUBJECTS["cnn"].x
    with pytest.warns(th.TorchhooksWarning, match="another score"):
        th.check_attribution(model, x, {"map": th.grad_cam(model, x, "3", th.versus(0, 1))})
    ours = th.attribution(model, x, 1, baseline=x / 2, row_names=[*"abc"])
    with pytest.raises(th.ArgumentError, match="rows in another order"):
        th.check_attribution(model, x.flip(0), {"ours": ours}, row_names=[*"cba"])


def test_deletion_keeps_special_tokens_and_matches_rows_by_name():
    model, texts = SUBJECTS["masked"].make(), dict(zip("abc", TEXTS, strict=True))
    options = {"target": ANSWER, "positions": 1}
    ours = th.attribution(model, th.as_texts(texts), method="occlusion", **options)
    reordered = th.as_texts(dict(reversed(texts.items())))
    found = th.check_attribution(model, reordered, {"ours": ours}, steps=4, **options)
    first = next(line for line in found if (line.name, line.fraction) == ("c", 0.25))
    assert first.score == pytest.approx(float(ours.score[2] - ours[2, 1:5].max()), abs=1e-5)
    empty = th.attribution(model, ["", "w1"], method="shapley", by="word", **options)
    assert empty.isnan().tolist() == [[True], [False]]
    with pytest.raises(th.InputError, match="has rows of"):
        th.check_attribution(model, [f"{text} w1" for text in TEXTS], {"ours": ours}, **options)
