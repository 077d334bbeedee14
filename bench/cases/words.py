"""Features by word, minimal pairs, and texts of many windows."""

import itertools
from functools import partial

import numpy as np
import torch
from minicons import scorer
from transformers import AutoTokenizer

import torchhooks as th
from measure import compare_slow, peak, seconds

torch.set_grad_enabled(False)
WORDS = "the unkempt horse that a child saw near every riverbank was ambling home and then fell."
LAYER, WINDOW = "transformer.h.5", 1024
random = np.random.default_rng(0)
gpt2 = th.load_model("distilbert/distilgpt2")
tokenizer = AutoTokenizer.from_pretrained(gpt2.name_or_path, pad_token="<|endoftext|>")


def windows_of(words: list[str]) -> list[list[int]]:
    ids, room = tokenizer.encode(" ".join(words)), WINDOW - 1
    firsts = [*range(0, len(ids) - room, room // 2), max(len(ids) - room, 0)]
    return [[tokenizer.bos_token_id, *ids[first : first + room]] for first in firsts]


def features(texts: int, rows_in_a_pass: int) -> None:
    """The bare passes have no head and no padding, and keep nothing but a text's last state."""
    words = random.choice(WORDS.split(), (texts, 10_000 // texts)).tolist()
    rows = sorted(itertools.chain(*map(windows_of, words)), key=len)
    alike = (torch.tensor([*group]) for _, group in itertools.groupby(rows, len))
    batches = [batch for group in alike for batch in group.split(rows_in_a_pass)]

    def bare() -> None:
        for batch in batches:
            gpt2.transformer(batch, use_cache=False)

    def check(_: None, found: torch.Tensor) -> None:
        last = torch.tensor(windows_of(words[-1])[-1:])
        expected = gpt2.transformer(last, use_cache=False).last_hidden_state[0, -1]
        torch.testing.assert_close(gpt2.transformer.ln_f(found[-1]), expected, atol=1e-3, rtol=1e-3)

    def ours() -> torch.Tensor:
        return th.extract_activations(gpt2, th.as_words(words), LAYER, "word_last")[LAYER]

    title = f"Features of 10,000 words in {texts} texts"
    compare_slow(title, {"bare passes": bare, "torchhooks": ours}, check, 5)


def minimal_pairs() -> None:
    stems = [" ".join(random.choice(WORDS.split(), n)) for n in random.integers(3, 11, 1000)]
    sentences = [f"{stem} {verb} here." for stem in stems for verb in ("is", "are")]
    peer = scorer.IncrementalLMScorer(gpt2, tokenizer=tokenizer)
    total = partial(peer.sequence_score, reduction=lambda x: -x.sum(0).item(), bos_token=True)
    batches = [sentences[start : start + 32] for start in range(0, len(sentences), 32)]
    jobs = {
        "minicons": lambda: [nats for batch in batches for nats in total(batch)],
        "torchhooks": lambda: [
            line.surprisal for line in th.surprisal(gpt2, sentences, "text", base=np.e)
        ],
    }
    compare_slow("1,000 minimal pairs", jobs, partial(np.testing.assert_allclose, atol=5e-3), 3)


def long_texts() -> None:
    small = th.load_model(gpt2.name_or_path, pretrained=False, n_layer=2, n_embd=192)
    analyses = {
        "features": lambda x: th.extract_activations(small, x, "transformer.h.1", "word_mean"),
        "surprisal": partial(th.surprisal, small),
    }
    print("\n| One text | tokens | s | peak MB |\n|---|--:|--:|--:|")
    for (name, analysis), windows in itertools.product(analyses.items(), (1, 10, 20)):
        words = th.as_words(random.choice(["the", "old", "horse"], windows * (WINDOW - 1)))
        job = partial(analysis, words)
        memory, time = peak(job), min(seconds(job) for _ in range(2))
        print(f"| {name} | {len(words):,} | {time:.2f} | {memory:.0f} |", flush=True)


if __name__ == "__main__":
    features(4, 4)
    features(500, 32)
    minimal_pairs()
    long_texts()
