"""attribution() against captum, on pretrained models and a tabular Learner."""

import warnings
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest
import torch
from captum import attr

import torchhooks as th
from toys import same

STEPS = 3


class Case(NamedTuple):
    """`forward` takes the `inputs` that captum varies, and `cells` shapes its answers as ours."""

    model: object
    x: object
    target: int
    forward: object
    inputs: tuple
    baselines: tuple
    windows: tuple  # captum's
    window: object
    cells: object


def picture_case(model, photo, scores):
    pixels = next(iter(th.model_input(model, [photo]).values()))
    zero = (torch.zeros_like(pixels),)
    return Case(model, [photo], 281, scores, (pixels,), zero, ((3, 112, 150),), (112, 150), sum)


@pytest.fixture(scope="module")
def resnet_case(resnet, photos):
    return picture_case(resnet, photos[0], resnet)


@pytest.fixture(scope="module")
def vit_case(vit, photos):
    return picture_case(vit, photos[0], lambda pixels: vit(pixels).logits)


@pytest.fixture(scope="module")
def sentiment_case():
    model = th.load_model("distilbert/distilbert-base-uncased-finetuned-sst-2-english", n_layers=2)
    text = ["A dull, charmless film."]
    ids = th.model_input(model, text)["input_ids"]
    empty = ids.clone()
    empty[:, 1:-1] = model.config.pad_token_id
    vectors = [(model.get_input_embeddings()(own).detach(),) for own in (ids, empty)]

    def scores(given):
        return model(inputs_embeds=given).logits

    return Case(model, text, 0, scores, *vectors, ((1, 768),), 1, lambda found: found[0].sum(2))


@pytest.fixture(scope="module")
def learner_case(tmp_path_factory):
    from fastai.tabular import all as tabular

    th.set_seed(0)
    draw = np.random.default_rng(0)
    table = pd.DataFrame(
        {
            "age": draw.normal(40, 9, 60),
            "job": draw.choice(["cook", "vet", "clerk"], 60),
            "rich": draw.choice(["no", "yes"], 60),
            "hours": draw.normal(35, 5, 60),
            "town": draw.choice(["Ayr", "Ely"], 60),
        }
    )
    ordered = table[["town", "job", "age", "hours", "rich"]]
    loaders = tabular.TabularDataLoaders.from_df(
        ordered,
        tmp_path_factory.mktemp("learner"),
        [tabular.Categorify, tabular.Normalize],
        ["town", "job"],
        ["age", "hours"],
        "rich",
        bs=16,
    )
    learn = tabular.tabular_learner(loaders, layers=[8])
    with learn.no_bar(), learn.no_logging():
        learn.fit(2)
    net, x = learn.model.eval(), table[:9]
    codes, numbers = loaders.test_dl(ordered[:9]).one_batch()[:2]
    inputs = *(e(codes[:, n]).detach() for n, e in enumerate(net.embeds)), numbers

    def scores(town, job, numbers):
        return net.layers(torch.cat([town, job, net.bn_cont(numbers)], 1))

    def cells(found):
        town, job, numbers = found
        return torch.stack([numbers[:, 0], job.sum(1), numbers[:, 1], town.sum(1)], 1)

    means = tuple(own.mean(0, keepdim=True) for own in inputs)
    windows = *(own.shape[1:] for own in inputs[:2]), (1,)
    return Case(learn, x, 1, scores, inputs, means, tuple(map(tuple, windows)), 1, cells)


@pytest.fixture(params=["resnet", "vit", "sentiment", "learner"])
def case(request):
    return request.getfixturevalue(f"{request.param}_case")


def check(case, expected, method, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # so few steps do not add up
        found = th.attribution(case.model, case.x, case.target, method, **options)
    largest = max(float(own.abs().max()) for own in expected)
    tolerance = max(5e-3 * largest, 1e-6)  # some ReLUs tip, and a score has its rounding
    same(found, case.cells(expected).detach(), atol=tolerance, rtol=0)


def test_smoothgrad(case, monkeypatch):
    """captum draws its own noise, so it is handed ours."""
    seed = int(torch.randint(2**31, (), generator=torch.manual_seed(1)))
    numbers = iter(range(len(case.inputs)))

    def our_noise(mean, unit):
        own = case.inputs[number := next(numbers)]
        draws = (np.random.default_rng(seed + 2 * number + n) for n in range(2))
        noise = torch.tensor(np.stack([draw.standard_normal(own.shape[1:]) for draw in draws]))
        spread = own.flatten(1).amax(1) - own.flatten(1).amin(1)
        return torch.cat([0.15 * size * noise for size in spread]).float()

    peer = attr.NoiseTunnel(attr.Saliency(case.forward))
    monkeypatch.setattr(torch, "normal", our_noise)
    expected = peer.attribute(case.inputs, nt_samples=2, target=case.target, abs=False)
    torch.manual_seed(1)
    check(case, expected, "smoothgrad", steps=2)


def test_integrated_gradients(case):
    peer = attr.IntegratedGradients(case.forward)
    expected = peer.attribute(case.inputs, case.baselines, case.target, n_steps=STEPS)
    check(case, expected, "integrated_gradients", steps=STEPS)


def test_slopes_at_the_embeddings_whose_sums_cancel(sentiment_case):
    case = sentiment_case
    expected = attr.Saliency(case.forward).attribute(case.inputs, case.target, abs=False)[0]
    found = th.attribution(case.model, case.x, case.target, "gradient", "**.word_embeddings")
    same(found, expected, atol=1e-3 * float(expected.abs().max()), rtol=0)


def test_gradients(case):
    plain = attr.Saliency(case.forward).attribute(case.inputs, case.target, abs=False)
    check(case, plain, "gradient")
    expected = attr.InputXGradient(case.forward).attribute(case.inputs, case.target)
    check(case, expected, "gradient_x_input")


def test_occlusion(case):
    peer = attr.Occlusion(case.forward)
    expected = peer.attribute(case.inputs, case.windows, case.windows, case.baselines, case.target)
    if case.window == 1:  # captum gives each feature of a vector the whole change
        expected = [own / size[-1] for own, size in zip(expected, case.windows, strict=True)]
    check(case, expected, "occlusion", window=case.window)


def test_a_learners_columns_keep_their_names_and_order(learner_case):
    found = th.attribution(learner_case.model, learner_case.x[:1])
    assert found.columns == ["age", "job", "hours", "town"]
    assert found.baseline == "the column means of the training data"


def test_overlapping_windows_and_a_layers_units(resnet_case):
    model, (pixels,) = resnet_case.model, resnet_case.inputs
    expected = attr.Occlusion(model).attribute(pixels, (3, 150, 150), (3, 50, 50), target=281)
    check(resnet_case, [expected], "occlusion", window=150, stride=50)
    peer = attr.LayerIntegratedGradients(model, model.layer3)
    expected = peer.attribute(pixels, target=281, n_steps=STEPS)
    check(resnet_case, [expected], "integrated_gradients", layer="layer3", steps=STEPS)
