"""Integrated gradients at equal steps."""

from typing import Any

import torch
from captum.attr import IntegratedGradients, LayerIntegratedGradients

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


pictures()
texts()
