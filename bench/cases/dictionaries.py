"""Fitting a dictionary of 6,144 features to distilgpt2's width. DEVICE chooses where it runs."""

import tempfile
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import nn

import torchhooks as th
from measure import DEVICE, compare_slow, peak, seconds

LAYER, FEATURES, K, EPOCHS = "transformer.h.3", 6144, 32, 3

model = th.load_model("distilbert/distilgpt2", device=DEVICE)
words = " ".join(dict.fromkeys(" ".join(topics.values()).split("\n\n"))).split()
texts = [" ".join(words[start : start + 40]) for start in range(0, 40_000, 40)]
tokens = th.extract_activations(model, texts, LAYER)[LAYER][:, 1:].flatten(0, 1)
tokens = tokens[~tokens[:, 0].isnan()]
tokens = tokens[torch.randperm(len(tokens), generator=torch.Generator().manual_seed(0))]
fitted, test = tokens[:50_000], tokens[50_000:55_000]


def explained(rebuilt: torch.Tensor) -> float:
    return float(1 - (rebuilt - test).square().sum() / (test - test.mean(0)).square().sum())


def dense_loop(batch_size: int, rate: float) -> float:
    """It gets as many vectors as we do, who hold a tenth out."""
    x = fitted[: len(fitted) * 9 // 10].to(DEVICE)
    mean, scale = x.mean(0), (x - x.mean(0)).std()
    encoder, decoder = nn.Linear(768, FEATURES).to(DEVICE), nn.Linear(FEATURES, 768).to(DEVICE)
    decoder.weight.data = nn.functional.normalize(encoder.weight.data).T.contiguous()
    optimizer = torch.optim.Adam([*encoder.parameters(), *decoder.parameters()], rate, fused=True)

    def rebuilt(batch: torch.Tensor) -> torch.Tensor:
        scores = encoder((batch - mean) / scale).relu()
        values, chosen = scores.topk(K, sorted=False)
        return decoder(torch.zeros_like(scores).scatter(1, chosen, values)) * scale + mean

    for _ in range(EPOCHS):
        for rows in torch.randperm(len(x)).split(batch_size):
            optimizer.zero_grad()
            nn.functional.mse_loss(rebuilt(x[rows]), x[rows]).backward()
            optimizer.step()
            decoder.weight.data /= decoder.weight.data.norm(dim=0)
    with torch.no_grad():
        return explained(rebuilt(test.to(DEVICE)).cpu())


def ours() -> float:
    dictionary = th.fit_dictionary({"x": fitted}, "x", FEATURES, K, EPOCHS, DEVICE)
    return explained(dictionary.decode(dictionary.encode(test)))


def check(*shares: float) -> None:
    print("\nVariance explained:", ", ".join(f"{share:.3f}" for share in shares))
    assert shares[-1] >= max(shares[:-1])


def memory_for(folder: Path, rows: int) -> None:
    store = th.write_activations({"x": tokens[torch.randint(len(tokens), (rows,))]}, folder)
    fit, times = partial(th.fit_dictionary, store, "x", FEATURES, K, 1, DEVICE, 512), []
    used = peak(lambda: times.append(seconds(fit)))
    print(f"| {rows:,} | {times[0]:.1f} | {used:.0f} |", flush=True)


if __name__ == "__main__":
    jobs = {f"dense loop, batches of {n:,}": partial(dense_loop, n, 2e-3) for n in (512, 2048)}
    jobs["torchhooks"] = partial(ours)
    compare_slow("Three epochs of 45,000 vectors", jobs, check, 1, warm_up=False)
    print("\n| Vectors in a store | s for an epoch | peak MB |\n|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as folder:
        for rows in (50_000, 500_000):
            memory_for(Path(folder, str(rows)), rows)
