"""CKA in memory and from a store."""

import subprocess
import sys
import tempfile

import torch
from torch import nn

import torchhooks as th
from measure import compare_slow, memory, seconds


def layers(shared: torch.Tensor) -> dict[str, torch.Tensor]:
    return {
        str(i): shared @ torch.randn(20, 768) + torch.randn(len(shared), 768) for i in range(12)
    }


def cached_grams(x: dict[str, torch.Tensor], y: dict[str, torch.Tensor]) -> torch.Tensor:
    """Each Gram matrix once, in the features' float32, and the unbiased HSIC of each pair."""

    def gram(features: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        found = (features @ features.T).fill_diagonal_(0)
        return found.flatten(), found.sum(0)

    def hsic(one: tuple[torch.Tensor, ...], other: tuple[torch.Tensor, ...]) -> torch.Tensor:
        (k, k_sums), (m, m_sums), n = one, other, len(one[1])
        totals = k_sums.sum() * m_sums.sum() / ((n - 1) * (n - 2))
        return k @ m + totals - 2 / (n - 2) * k_sums @ m_sums

    left, right = ([gram(value) for value in side.values()] for side in (x, y))
    own = [torch.stack([hsic(each, each) for each in side]).sqrt() for side in (left, right)]
    return torch.tensor([[hsic(a, b) for b in right] for a in left]) / own[0].outer(own[1])


def in_memory() -> None:
    shared = torch.randn(5000, 20)
    x, y = layers(shared), layers(shared)
    jobs = {
        "cached Gram matrices": lambda: cached_grams(x, y),
        "torchhooks": lambda: th.compare_layers(x, y),
    }

    def check(expected: torch.Tensor, found: torch.Tensor) -> None:
        torch.testing.assert_close(found.float(), expected, atol=5e-3, rtol=0)

    compare_slow("CKA of 12 by 12 layers, 5,000 rows", jobs, check, 7)


def from_stores() -> None:
    model = nn.Sequential(nn.Linear(8, 768), *(nn.Tanh() for _ in range(11)))
    print("\n| CKA of a store's 12 layers | s | the process's peak MB |\n|---|--:|--:|", flush=True)
    for rows in (12_500, 50_000):
        with tempfile.TemporaryDirectory() as folder:
            th.extract_activations(model, torch.randn(rows, 8), batch_size=512, path=folder)
            subprocess.run([sys.executable, __file__, folder, str(rows)], check=True)


if len(sys.argv) == 1:
    in_memory()
    from_stores()
else:
    took = seconds(lambda: th.compare_layers(sys.argv[1]))
    print(f"| {int(sys.argv[2]):,} rows | {took:.0f} | {memory('VmHWM'):.0f} |")
