"""Edges and paths on GPT-2 with 16 prompts. DEVICE chooses where they run."""

from functools import partial
from itertools import permutations
from typing import Any

import numpy as np
import torch
from transformer_lens.model_bridge import TransformerBridge
from transformers import AutoTokenizer

import torchhooks as th
from measure import DEVICE, compare_slow, memory, seconds, start_peak

NAME = "openai-community/gpt2"
PROMPT = "When {} and {} went to the store, {} gave a drink to"
NAMES = ("Mary", "John", "Tom", "Sarah", "Anna", "Mark", "Paul", "Lisa", "James")

model, tokenizer = th.load_model(NAME, device=DEVICE), AutoTokenizer.from_pretrained(NAME)
blocks = model.transformer.h


def task(count: int) -> tuple[list[str], list[str], list[str], list[str]]:
    """The prompts, their sources, and the right and wrong answers."""
    pairs = list(permutations(NAMES, 2))[:count]
    texts = ([PROMPT.format(a, b, (b, a)[side]) for a, b in pairs] for side in (0, 1))
    return *texts, *([f" {pair[side]}" for pair in pairs] for side in (0, 1))


clean, swapped, *answers = task(16)
clean_ids, swapped_ids, *answer_ids = (
    tokenizer(texts, return_tensors="pt").input_ids.to(DEVICE) for texts in task(16)
)


def score(logits: torch.Tensor) -> torch.Tensor:
    right, wrong = (logits[:, -1].gather(1, ids) for ids in answer_ids)
    return (right - wrong).mean()


def our_edges(count: int = 16) -> dict[tuple[str, str], float]:
    x, source, *sides = task(count)
    edges = th.edge_attribution(model, x, source, th.versus(*sides))
    return {(edge["from"], edge["to"]): edge["effect"] for edge in edges}


def their_edges(peer: Any) -> dict[tuple[str, str], float]:
    """The senders' changes go into one buffer, and each receiver's gradient is used as it comes."""
    senders = [
        "input",
        *(f"L{n}{part}" for n in range(12) for part in (*(f"H{h}" for h in range(12)), "MLP")),
    ]
    changes = torch.zeros(len(senders), *clean_ids.shape, 768, device=DEVICE)
    effects = {}

    def send(start: int, sign: int, value: torch.Tensor, **_: Any) -> None:
        rows = value.detach().movedim(2, 0) if value.ndim == 4 else value.detach()[None]
        changes[start : start + len(rows)].add_(rows, alpha=sign)

    def receive(names: list[str], reach: int, gradient: torch.Tensor) -> None:
        rows = gradient.movedim(2, 0) if gradient.ndim == 4 else gradient[None]
        products = (rows.flatten(1) @ changes[:reach].flatten(1).T).tolist()
        for name, row in zip(names, products, strict=True):
            effects.update({(sender, name): v for sender, v in zip(senders, row, strict=False)})

    def listen(names: list[str], reach: int, value: torch.Tensor, **_: Any) -> torch.Tensor:
        value = value.view_as(value)
        value.register_hook(partial(receive, names, reach))
        return value

    points, receivers = (
        {"blocks.0.hook_resid_pre": 0},
        {"blocks.11.hook_resid_post": (["output"], 157)},
    )
    for n in range(12):
        points |= {
            f"blocks.{n}.attn.hook_result": 1 + 13 * n,
            f"blocks.{n}.hook_mlp_out": 13 + 13 * n,
        }
        receivers[f"blocks.{n}.hook_mlp_in"] = [f"L{n}MLP"], 13 + 13 * n
        for part in "qkv":
            receivers[f"blocks.{n}.hook_{part}_input"] = (
                [f"L{n}H{h}.{part}" for h in range(12)],
                1 + 13 * n,
            )
    with torch.no_grad():
        peer.run_with_hooks(
            swapped_ids, fwd_hooks=[(at, partial(send, n, 1)) for at, n in points.items()]
        )
    hooks = [(at, partial(send, n, -1)) for at, n in points.items()]
    hooks += [(at, partial(listen, *own)) for at, own in receivers.items()]
    score(peer.run_with_hooks(clean_ids, fwd_hooks=hooks)).backward()
    return effects


def check_edges(theirs: dict[Any, float], ours: dict[Any, float]) -> None:
    assert len(ours) == len(theirs) == 32_491
    np.testing.assert_allclose([ours[edge] for edge in theirs], list(theirs.values()), atol=2e-3)


@torch.no_grad()
def loop_of_paths() -> list[float]:
    """A whole pass for each head, whose change is added to the last block's output."""
    heads: dict[Any, list[torch.Tensor]] = {block.attn.c_proj: [] for block in blocks}
    handles = [m.register_forward_pre_hook(lambda m, a: heads[m].append(a[0])) for m in heads]
    model(clean_ids, use_cache=False), model(swapped_ids, use_cache=False)
    for handle in handles:
        handle.remove()
    scores = []
    for projection, (own, source) in heads.items():
        for columns in torch.arange(768).split(64):
            shift = (source - own)[..., columns] @ projection.weight[columns]
            with model.transformer.ln_f.register_forward_pre_hook(lambda m, a, s=shift: a[0] + s):
                scores.append(score(model(clean_ids, use_cache=False).logits).item())
    return scores


def our_paths(count: int = 16) -> list[float]:
    x, source, *sides = task(count)
    layers, options = "transformer.h.*.attn:heads", {"to": "output", "batch_size": 16}
    found = th.patch_sweep(model, x, th.versus(*sides), layers, source, "head", **options)
    return [line["score"] for line in found]


def peer() -> Any:
    bridge = TransformerBridge.boot_transformers(NAME, device=DEVICE)
    bridge.enable_compatibility_mode(no_processing=True)
    for setting in ("split_qkv_input", "attn_result", "hook_mlp_in"):
        getattr(bridge, f"set_use_{setting}")(True)
    for parameter in bridge.parameters():  # only the embeddings, to start the graph
        parameter.requires_grad_(parameter.shape == (1024, 768))
    return bridge


if __name__ == "__main__":
    jobs = {"TransformerLens": partial(their_edges, peer()), "torchhooks": our_edges}
    compare_slow("All 32,491 edges", jobs, check_edges, 5)
    jobs = {"a loop of whole passes": loop_of_paths, "torchhooks": our_paths}
    compare_slow(
        "Paths from 144 heads to the output",
        jobs,
        partial(np.testing.assert_allclose, atol=2e-3),
        1,
        warm_up=False,
    )
    print("\n| Prompts | edges, s | peak MB | paths, s | peak MB |\n|--:|--:|--:|--:|--:|")
    for count in (16, 64):
        cells = []
        for job in (our_edges, our_paths):
            before = start_peak()
            cells += [f"{seconds(partial(job, count)):.1f}", f"{memory('VmHWM') - before:.0f}"]
        print(f"| {count} | {' | '.join(cells)} |", flush=True)
