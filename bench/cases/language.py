"""Surprisal, attention patterns, and hooks on a short text."""

import math
from typing import Any

import numpy as np
import torch
from minicons import scorer
from transformers import AutoTokenizer

import torchhooks as th
from measure import compare, compare_slow

torch.set_grad_enabled(False)
WORDS = "the old horse that a child saw near every river was walking slowly home and then fell"
random = np.random.default_rng(0)
lengths = random.lognormal(math.log(20), 0.6, 96).round().clip(2).astype(int)
sentences = [" ".join(random.choice(WORDS.split(), length)) for length in lengths]

gpt2 = th.load_model("openai-community/gpt2")
tokenizer = AutoTokenizer.from_pretrained(gpt2.name_or_path, pad_token="<|endoftext|>")
batches = [sentences[start : start + 32] for start in range(0, len(sentences), 32)]


def surprisal_loop() -> list[float]:
    found = []
    for batch in batches:
        given = tokenizer(
            [tokenizer.bos_token + s for s in batch], padding=True, return_tensors="pt"
        )
        logs = gpt2(**given, use_cache=False).logits[:, :-1].log_softmax(-1)
        own = logs.gather(2, given.input_ids[:, 1:, None])[..., 0]
        found += (-own[given.attention_mask[:, 1:].bool()] / math.log(2)).tolist()
    return found


def minicons(peer: Any) -> list[float]:
    rows = (peer.token_score(batch, True, base_two=True, bos_token=True) for batch in batches)
    return [bits for batch in rows for row in batch for _, bits in row[1:]]


def surprisal() -> None:
    peer = scorer.IncrementalLMScorer(gpt2, tokenizer=tokenizer)
    jobs = {
        "in-order loop": surprisal_loop,
        "torchhooks": lambda: [line.surprisal for line in th.surprisal(gpt2, sentences, "token")],
        "minicons": lambda: minicons(peer),
    }

    def check(expected: list[float], *others: list[float]) -> None:
        np.testing.assert_allclose(others, [expected] * 2, atol=2e-3)

    compare_slow("Surprisal of 96 sentences", jobs, check, 7)


def attention() -> None:
    bert = th.load_model("google-bert/bert-base-uncased").bert
    eager = th.load_model("google-bert/bert-base-uncased", attn_implementation="eager").bert
    ids = torch.randint(1000, 20_000, (8, 128))
    jobs = {
        "eager attention": lambda: eager(ids, output_attentions=True).attentions,
        "torchhooks": lambda: tuple(th.attention_maps(bert, ids).values()),
    }

    def check(expected: Any, found: Any) -> None:
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)

    compare_slow("All of BERT's patterns, 8 rows of 128 tokens", jobs, check, 9)


def small_hooks() -> None:
    other, ids = th.load_model(gpt2.name_or_path), torch.randint(50_000, (1, 16))
    leaves, kept = th.find_layers(gpt2, leaves=True), {}
    for name in leaves:
        layer = other.get_submodule(name)
        layer.register_forward_hook(lambda m, i, o, name=name: kept.update({name: o.clone()}))
    with th.hook_outputs(gpt2, layers=leaves) as hooks:
        jobs = {"clone hooks": lambda: other(ids), "torchhooks": lambda: gpt2(ids)}
        compare("Every leaf of GPT-2, one row of 16 tokens", jobs, 101)
    torch.testing.assert_close({name: hooks[name].stored for name in kept}, kept)


if __name__ == "__main__":
    surprisal()
    attention()
    small_hooks()
