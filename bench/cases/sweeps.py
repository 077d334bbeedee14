"""Patching sweeps on GPT-2. DEVICE chooses where they run."""

from functools import partial
from itertools import product
from typing import Any

import numpy as np
import torch
from transformers import AutoTokenizer

import torchhooks as th
from measure import DEVICE, compare_slow

NAME = "openai-community/gpt2"
PROMPT = "When {} and {} went to the store, {} gave a drink to"
PAIRS = [("Mary", "John"), ("Tom", "Sarah")]

torch.set_grad_enabled(False)
model, tokenizer = th.load_model(NAME, device=DEVICE), AutoTokenizer.from_pretrained(NAME)
blocks = model.transformer.h
clean = [PROMPT.format(a, b, b) for a, b in PAIRS]
swapped = [PROMPT.format(a, b, a) for a, b in PAIRS]
answers = [[f" {pair[side]}" for pair in PAIRS] for side in (0, 1)]
clean_ids, swapped_ids, *answer_ids = (
    tokenizer(texts, return_tensors="pt").input_ids.to(DEVICE)
    for texts in (clean, swapped, *answers)
)
TOKENS = [(slice(None), token) for token in range(clean_ids.shape[1])]


def score(logits: torch.Tensor) -> float:
    right, wrong = (logits[:, -1].gather(1, ids) for ids in answer_ids)
    return (right - wrong).mean().item()


def put_in(kept: torch.Tensor, place: Any, value: torch.Tensor, **_: Any) -> torch.Tensor:
    value = value.clone()
    value[place] = kept[place]
    return value


def loop(by: str) -> list[float]:
    """A whole pass for each cell, with a hook on the input of a block or of its projection."""
    layers = list(blocks) if by == "token" else [block.attn.c_proj for block in blocks]
    places = TOKENS if by == "token" else [(..., slice(64 * h, 64 * h + 64)) for h in range(12)]
    kept, scores = {}, []
    handles = [
        each.register_forward_pre_hook(lambda m, a: kept.update({m: a[0]})) for each in layers
    ]
    model(clean_ids, use_cache=False)
    for handle in handles:
        handle.remove()
    for layer, place in product(layers, places):
        patch = partial(put_in, kept[layer], place)
        with layer.register_forward_pre_hook(lambda m, a, patch=patch: (patch(a[0]), *a[1:])):
            scores.append(score(model(swapped_ids, use_cache=False).logits))
    return scores


def ours(by: str, method: str = "exact") -> list[float]:
    layers = "transformer.h.*:input" if by == "token" else "transformer.h.*.attn:heads"
    found = th.patch_sweep(model, swapped, th.versus(*answers), layers, clean, by, method=method)
    return [line["score"] for line in found]


def transformer_lens(peer: Any, by: str) -> list[float]:
    point = "hook_resid_pre" if by == "token" else "attn.hook_z"
    places = TOKENS if by == "token" else [(..., head, slice(None)) for head in range(12)]
    cache = peer.run_with_cache(clean_ids)[1]
    return [
        score(
            peer.run_with_hooks(swapped_ids, fwd_hooks=[(name, partial(put_in, cache[name], at))])
        )
        for name, at in product((f"blocks.{i}.{point}" for i in range(12)), places)
    ]


def check(expected: list[float], exact: list[float], estimated: list[float], peer: Any) -> None:
    np.testing.assert_allclose([exact, peer], [expected, expected], atol=2e-3)
    print(
        f"\nThe estimate's correlation with the truth is {np.corrcoef(exact, estimated)[0, 1]:.2f}."
    )


if __name__ == "__main__":
    from transformer_lens.model_bridge import TransformerBridge

    bridge = TransformerBridge.boot_transformers(NAME, device=DEVICE)
    for by in ("token", "head"):
        jobs = {
            "a loop of whole passes": partial(loop, by),
            "torchhooks": partial(ours, by),
            "torchhooks, by gradient": partial(ours, by, "gradient"),
            "TransformerLens": partial(transformer_lens, bridge, by),
        }
        compare_slow(f"Sweep by block and {by}", jobs, check, 2)
