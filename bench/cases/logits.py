"""The memory of jobs that read few logits or none, and how soon too large a result is refused."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from transformers import GPT2Config, GPT2LMHeadModel

import torchhooks as th
from measure import peak, seconds

BLOCK = "transformer.h.0"
ids = torch.randint(50_257, (16, 250))


def tiny_model() -> Any:
    return GPT2LMHeadModel(GPT2Config(n_embd=32, n_layer=2, n_head=2)).eval()


@torch.no_grad()
def bare(model: Any) -> None:
    model(ids)


def steered_generation(model: Any) -> None:
    with th.hook_steer(model, BLOCK, torch.ones(32)):
        th.generate_text(model, texts, 2)


def too_many_texts() -> None:
    with suppress(th.SizeError):
        th.attention_maps(gpt2, [f"{texts[0][:200]} {number}" for number in range(200_000)])
        raise AssertionError("It was not refused.")


gpt2 = th.load_model("distilbert/distilgpt2")
texts = [" the" * 249 + f" {number}" for number in range(16)]
JOBS: dict[str, Callable[[Any], Any]] = {
    "bare forward pass": bare,
    "`patch_sweep()`": lambda model: th.patch_sweep(model, ids, 5, BLOCK, ablate="zero"),
    "`attribution()`, gradient times input": lambda model: th.attribution(
        model, ids, 5, "gradient_x_input"
    ),
    "`attribution()`, integrated gradients": lambda model: th.attribution(
        model, ids, 5, baseline=ids.flip(1), steps=2
    ),
    "`layer_gradients()`": lambda model: th.layer_gradients(model, ids, BLOCK, 5),
    "`logit_attribution()`": lambda model: th.logit_attribution(model, ids, 5),
    "`attention_maps()`": lambda model: th.attention_maps(model, ids),
    "`logit_lens()`": lambda model: th.logit_lens(model, ids),
    "`generate_text()`, steered": steered_generation,
}

print("\n| A first call on 16 texts of 250 tokens | peak MB |\n|---|--:|")
for name, job in JOBS.items():
    model = tiny_model()
    model.name_or_path = model.config._name_or_path = "distilbert/distilgpt2"  # for its tokenizer
    th.model_input(model, texts)
    print(f"| {name} | {peak(partial(job, model)):.0f} |", flush=True)
print(f"\nAttention maps of 200,000 texts are refused in {seconds(too_many_texts):.1f} s.")
