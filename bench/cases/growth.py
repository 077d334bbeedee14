"""Time and memory at ten times the size. Arguments choose the cases by a word of their titles."""

import sys
import tempfile
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import nn

import torchhooks as th
from measure import Job, peak, seconds

ROUNDS, HOME = 3, tempfile.TemporaryDirectory()

wide = nn.Sequential(nn.Linear(32, 512), nn.ReLU(), nn.Linear(512, 512))
table = np.random.default_rng(0).normal(size=(100_000, 32))
few_rows = torch.ones(9, 8)


def to_store(rows: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        th.extract_activations(wide, table[:rows], "2", path=folder)


def in_memory(rows: int) -> None:
    assert len(th.extract_activations(wide, table[:rows], "2")["2"]) == rows


def gradient_norms(rows: int) -> None:
    norms = th.per_sample_norms(wide, table[:rows], np.zeros(rows), "cross_entropy", None, 256)
    assert norms.shape == (rows, 4)


def recorded(batches: int) -> None:
    with th.Recorder(wide, "2", reduction="var") as recorder, torch.no_grad():
        for _ in range(batches):
            wide(torch.ones(32, 32))
    assert recorder.samples == {"2": 32 * batches}


@cache
def store_of(rows: int) -> Any:
    return th.extract_activations(wide, table[:rows], ["0", "2"], path=f"{HOME.name}/{rows}")


def probed(rows: int) -> None:
    th.probe_layers({"a": table[:rows]}, table[:rows, 0] + table[:rows, 1])


def swept(rows: int) -> None:
    th.patch_sweep(wide, table[:rows], 0, ["0", "1"], ablate="mean")


@cache
def language_model() -> Any:
    return th.load_model("distilbert/distilgpt2", pretrained=False, n_layer=2, n_embd=48)


def on_texts(work: Callable[..., Any], *args: Any) -> Callable[[int], Job]:
    return lambda rows: partial(work, language_model(), ["The cat sat on it."] * rows, *args)


def hooked(model: nn.Module) -> None:
    with th.hook_outputs(model, layers="**") as hooks:
        th.run_model(model, few_rows)
    assert list(th.activations(hooks)) == [hooks[layer].name for layer in hooks.layers]


def summarised(model: nn.Module) -> None:
    with th.hook_stats(model, "**", training_only=False) as stats:
        th.run_model(model, few_rows)
    assert len(stats.rows()) == len(stats.layers)


def stored(model: nn.Module) -> None:
    with tempfile.TemporaryDirectory() as folder:
        th.read_activations(th.extract_activations(model, few_rows, "**", path=folder))


def restored(model: nn.Module) -> None:
    th.Snapshot(model).restore(model)


def reloaded(model: nn.Module) -> None:
    model.load_state_dict(model.state_dict())


def sized(work: Callable[[int], Any]) -> Callable[[int], Job]:
    return lambda size: partial(work, size)


def deep(work: Callable[..., Any], *args: Any) -> Callable[[int], Job]:
    def make(modules: int) -> Job:
        blocks = (nn.Sequential(*(nn.Linear(8, 8) for _ in range(9))) for _ in range(modules // 10))
        return partial(work, nn.Sequential(*blocks), *args)

    return make


CASES = {
    "rows to a store (2 kB each)": (10_000, sized(to_store)),
    "rows in memory (2 kB each)": (10_000, sized(in_memory)),
    "rows of per-sample norms": (2_000, sized(gradient_norms)),
    "batches into a reduction": (300, sized(recorded)),
    "rows of CKA, from a store": (5_000, sized(lambda rows: th.compare_layers(store_of(rows)))),
    "rows of `top_rows`, from a store": (5_000, sized(lambda n: th.top_rows(store_of(n), "2"))),
    "rows of a probe": (2_000, sized(probed)),
    "rows of integrated gradients": (100, sized(lambda n: th.attribution(wide, table[:n], 0))),
    "rows of a sweep": (500, sized(swept)),
    "texts of surprisal": (128, on_texts(th.surprisal)),
    "texts of the lens": (64, on_texts(th.logit_lens)),
    "texts of direct parts": (64, on_texts(th.logit_attribution, " the")),
    "texts of attention maps": (320, on_texts(th.attention_maps)),
    "texts of generation": (64, on_texts(th.generate_text, 2)),
    "modules hooked and read by name": (500, deep(hooked)),
    "modules hooked and read by name, more": (5_000, deep(hooked)),
    "modules with statistics": (500, deep(summarised)),
    "modules extracted": (500, deep(th.extract_activations, few_rows, "**")),
    "modules stored and read back": (500, deep(stored)),
    "modules in `layer_info`": (500, deep(th.layer_info)),
    "modules in per-sample gradients": (500, deep(th.per_sample_grads, few_rows, few_rows, "mse")),
    "modules snapshotted": (500, deep(th.Snapshot)),
    "modules snapshotted, more": (5_000, deep(th.Snapshot)),
    "modules snapshotted and restored": (500, deep(restored)),
    "modules in torch's own `load_state_dict`": (500, deep(reloaded)),
}

print(
    "\n| Growth | size | s | s at 10x | ratio (quartiles) | peak MB | peak MB at 10x |\n"
    "|---|--:|--:|--:|--:|--:|--:|"
)
for title, (size, make) in CASES.items():
    if len(sys.argv) > 1 and not any(word in title for word in sys.argv[1:]):
        continue
    small, large = make(size), make(10 * size)
    small(), large()
    peaks = f"{peak(small):.0f} | {peak(large):.0f}"
    # Ten small runs a round, or their median would miss the occasional full garbage collection.
    times = np.array(
        [(np.mean([seconds(small) for _ in range(10)]), seconds(large)) for _ in range(ROUNDS)]
    )
    low, mid, high = np.quantile(times[:, 1] / times[:, 0], [0.25, 0.5, 0.75])
    medians = "{:.2f} | {:.2f}".format(*np.median(times, 0))
    print(
        f"| {title} | {size:,} | {medians} | {mid:.1f} ({low:.1f}-{high:.1f}) | {peaks} |",
        flush=True,
    )
