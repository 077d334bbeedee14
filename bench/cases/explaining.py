"""Integrated gradients at equal steps, and Shapley values at equally many orders."""

from functools import partial
from typing import Any

import torch
from captum.attr import IntegratedGradients, LayerIntegratedGradients, ShapleyValueSampling

import torchhooks as th
from measure import compare_slow

STEPS = 32


def check(expected: torch.Tensor, found: torch.Tensor) -> None:
    assert torch.dist(expected.float(), found) < 5e-3 * expected.norm()


def pictures() -> None:
    model, x = th.load_model("timm/resnet18.a1_in1k"), torch.randn(2, 3, 224, 224)
    peer = IntegratedGradients(model)
    jobs = {
        "captum": lambda: peer.attribute(x, target=285, n_steps=STEPS),
        "torchhooks": lambda: th.attribution(model, x, 285, steps=STEPS),
        "captum, 8 rows a pass": lambda: peer.attribute(
            x, 0, 285, None, STEPS, internal_batch_size=8
        ),
    }
    compare_slow("Integrated gradients of 2 pictures", jobs, lambda a, b, _: check(a, b))


def texts() -> None:
    model = th.load_model("distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    x = ["The plot is thin, but the acting is superb.", "The cast is fine, and the film is dull."]
    ids = th.model_input(model, x)["input_ids"]
    padding = ids.clone()
    padding[:, 1:-1] = 0
    peer = LayerIntegratedGradients(lambda ids: model(ids).logits, model.get_input_embeddings())

    def theirs() -> Any:
        return peer.attribute(ids, padding, 1, n_steps=STEPS).sum(2)

    jobs = {"captum": theirs, "torchhooks": lambda: th.attribution(model, x, 1, steps=STEPS)}
    compare_slow("Integrated gradients of 2 sentences", jobs, check, 7)


def close_on_average(expected: torch.Tensor, found: torch.Tensor, _: torch.Tensor) -> None:
    assert torch.dist(expected, found) < 0.35 * expected.norm()  # both are samples


def shapley(
    title: str, model: Any, x: torch.Tensor, ours: Any, orders: int, **options: Any
) -> None:
    peer = partial(ShapleyValueSampling(model).attribute, x, target=1, n_samples=orders, **options)
    jobs = {"captum": peer, "torchhooks": ours}
    jobs["captum, 16 removals a pass"] = partial(peer, perturbations_per_eval=16)
    compare_slow(title, jobs, close_on_average)


def shapley_values() -> None:
    nn = torch.nn
    table = torch.randn(8, 16)
    model = nn.Sequential(nn.Linear(16, 128), nn.ReLU(), nn.Linear(128, 128), nn.Linear(128, 2))
    ours = partial(th.attribution, model, table, 1, "shapley", baseline=0, steps=64)
    shapley("Shapley values of 8 rows of 16 columns, 64 orders", model, table, ours, 64)

    bert = th.load_model("distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    text = "The plot is thin, but the acting is superb."
    ids = th.model_input(bert, text)["input_ids"]
    padding, places = ids.clone(), torch.arange(ids.shape[1])[None]
    padding[:, 1:-1] = places[:, -1] = 0  # the two special tokens are one group
    ours = partial(th.attribution, bert, text, 1, "shapley", steps=64)
    title = "Shapley values of 11 tokens, 64 orders"
    shapley(title, lambda x: bert(x).logits, ids, ours, 64, baselines=padding, feature_mask=places)


pictures()
texts()
shapley_values()
