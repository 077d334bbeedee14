"""What a model's first call costs, in bare passes. It makes the dry runs that later calls reuse."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

import torchhooks as th
from measure import seconds, start_peak

SENTENCES = ["The cat sat on the mat.", "Rome is the capital of", "It rained, so we all stayed in."]
ROUNDS = 5
JOBS: dict[str, Callable[..., Any]] = {
    "`surprisal()`": th.surprisal,
    "`logit_lens()`": th.logit_lens,
    "`attention_maps()`": th.attention_maps,
    "`logit_attribution()`": partial(th.logit_attribution, target=" Italy"),
    "`attribution()`, gradient times input": partial(th.attribution, method="gradient_x_input"),
}


def one_round(job: Callable[..., Any]) -> list[float]:
    """The model is new, but its tokenizer is loaded and its weights have been read once."""
    model = th.load_model("distilbert/distilgpt2")
    bare = torch.no_grad()(partial(model, **th.model_input(model, SENTENCES)))
    call = partial(job, model, SENTENCES)
    bare()
    start_peak()
    before, first, *later = map(seconds, (bare, call, call, bare, call, bare, call))
    unit, again = np.median([before, *later[1::2]]), np.median(later[::2])
    return [first / unit, again / unit, (first - again) / unit]


print("\n| distilgpt2, in bare passes | first call | later call | difference |\n|---|--:|--:|--:|")
for name, job in JOBS.items():
    rounds = [one_round(job) for _ in range(ROUNDS + 1)][1:]  # the first one imports
    quartiles = np.quantile(rounds, [0.5, 0.25, 0.75], axis=0).T
    print(
        f"| {name} |", *("{:.1f} ({:.1f}-{:.1f}) |".format(*own) for own in quartiles), flush=True
    )
