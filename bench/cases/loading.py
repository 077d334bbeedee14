"""The peak memory of loading each kind of file, over the size of its weights."""

import tempfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import safetensors.torch
import torch
from torch import nn

import torchhooks as th
from measure import memory, seconds, start_peak

WIDTH, DEPTH = 2048, 24


def network(width=WIDTH):
    return nn.Sequential(*(nn.Linear(width, width) for _ in range(DEPTH)))


def write(folder, width):
    """Save one model in each way, and return the options that load each file."""
    model, built = network(width), {"architecture": network, "args": [width]}
    state = model.state_dict()
    moments = {name: [tensor.clone(), tensor.clone()] for name, tensor in state.items()}
    torch.save(state, folder / "weights.pt")
    torch.save(state, folder / "old_format.pth", _use_new_zipfile_serialization=False)
    torch.save(
        {"model": nn.DataParallel(model).state_dict(), "adam": moments}, folder / "with_adam.ckpt"
    )
    safetensors.torch.save_file(state, folder / "weights.safetensors")
    torch.save(model, folder / "whole.pt")
    torch.export.save(torch.export.export(model, (torch.ones(2, width),)), folder / "program.pt2")
    whole = ("whole.pt", "program.pt2")
    return {
        file.name: {"trust": True} if file.name in whole else built for file in folder.iterdir()
    }


def load(small, small_options, path, options):
    th.load_model(small, **small_options)  # so that no import counts
    before = start_peak()
    return seconds(lambda: th.load_model(path, **options)), memory("VmHWM") - before


if __name__ == "__main__":
    size = 4 * DEPTH * WIDTH * (WIDTH + 1) / 1e6
    print(f"\n| Loading {size:.0f} MB of weights | s | peak MB | ratio |\n|---|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as small, tempfile.TemporaryDirectory() as large:
        tiny = write(Path(small), 4)
        for name, options in sorted(write(Path(large), WIDTH).items()):
            with ProcessPoolExecutor(1, get_context("spawn")) as pool:
                job = pool.submit(load, Path(small, name), tiny[name], Path(large, name), options)
                elapsed, peak = job.result()
            print(f"| `{name}` | {elapsed:.1f} | {peak:.0f} | {peak / size:.2f} |", flush=True)
