"""Keeping a device busy. With DEVICE=cuda on a GPU; otherwise a model that sleeps stands in."""

import tempfile
import time
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import skimage
import timm
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader

import torchhooks as th
from measure import DEVICE, compare, compare_slow
from torchhooks.utils.background import usable_cores

IS_REHEARSAL = DEVICE == "cpu"


def write_photos(folder: str, count: int) -> list[str]:
    photo = Image.open(Path(skimage.data_dir, "astronaut.png"))
    paths = [f"{folder}/{number:04d}.jpg" for number in range(count)]
    for number, path in enumerate(paths):
        photo.rotate(number).resize((640, 480)).save(path)
    return paths


class Photos(torch.utils.data.Dataset):
    def __init__(self, paths: list[str], model: nn.Module) -> None:
        config = timm.data.resolve_model_data_config(model)
        self.paths, self.transform = paths, timm.data.create_transform(**config)

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> torch.Tensor:
        return self.transform(Image.open(self.paths[index]).convert("RGB"))


class Sleeper(nn.Module):
    """Takes 4 ms a row and no processor time, as a device does."""

    def __init__(self, like: nn.Module) -> None:
        super().__init__()
        self.pretrained_cfg, self.layer4 = like.pretrained_cfg, nn.Identity()

    def forward_features(self, x: torch.Tensor) -> torch.Tensor:
        time.sleep(0.004 * len(x))
        return self.layer4(x)

    forward = forward_features


def agree(expected: Any, *others: Any) -> None:
    for found in others:
        torch.testing.assert_close(found, expected, atol=2e-2, rtol=1e-2)  # GPUs round to TF32


def in_turn(job: Any) -> Any:
    """Our own run, without its background threads."""
    with (
        mock.patch("torchhooks.inputs.rowwise._FEWEST_FOR_THREADS", 10**9),
        mock.patch(
            "torchhooks.analyses.activations.resume.behind",
            lambda: nullcontext(lambda task: task()),
        ),
    ):
        return job()


@torch.no_grad()
def photos(model: nn.Module, paths: list[str], title: str) -> None:
    def loader() -> torch.Tensor:
        options = {"num_workers": usable_cores(), "pin_memory": not IS_REHEARSAL}
        batches = DataLoader(Photos(paths, model), 32, **options)
        maps = (model.forward_features(x.to(DEVICE, non_blocking=True)) for x in batches)
        return torch.cat([own.mean((2, 3)) for own in maps]).cpu()

    def ours() -> torch.Tensor:
        return th.extract_activations(model, paths, "layer4", "spatial_mean")["layer4"]

    jobs = {"DataLoader": loader, "torchhooks": ours, "without threads": partial(in_turn, ours)}
    compare_slow(f"{title}, {len(paths):,} JPEG files", jobs, agree)


def photos_to_a_store(model: nn.Module, paths: list[str]) -> None:
    def ours() -> torch.Tensor:
        with tempfile.TemporaryDirectory() as folder:
            th.extract_activations(model, paths, "layer4", path=folder)
            return th.read_activations(folder, rows=[0, len(paths) - 1])["layer4"]

    jobs = {"without threads": partial(in_turn, ours), "torchhooks": ours}
    compare_slow(f"The sleeper's {len(paths):,} inputs to a store", jobs, agree)


@torch.no_grad()
def tokens(rows: int) -> None:
    model, ids = (
        th.load_model("openai-community/gpt2", device=DEVICE),
        torch.randint(9999, (rows, 64)),
    )

    def loop() -> torch.Tensor:
        with tempfile.TemporaryDirectory() as folder:
            for number, batch in enumerate(ids.split(32)):
                states = model.transformer(batch.to(DEVICE), use_cache=False).last_hidden_state
                np.save(f"{folder}/{number}.npy", states.cpu().numpy())
            return torch.from_numpy(np.load(f"{folder}/0.npy")[:1])

    def ours() -> torch.Tensor:
        with tempfile.TemporaryDirectory() as folder:
            th.extract_activations(model, ids, "transformer.ln_f", path=folder)
            return th.read_activations(folder, rows=0)["transformer.ln_f"]

    jobs = {"np.save": loop, "torchhooks": ours}
    compare_slow(f"GPT-2's activations of {rows:,} rows to disk", jobs, agree)


def training(rows: int) -> None:
    x, y = torch.randn(rows, 3, 224, 224, device=DEVICE), torch.randint(9, (rows,), device=DEVICE)
    bare, watched = (timm.create_model("resnet50").to(DEVICE) for _ in range(2))

    def stepper(model: nn.Module) -> Any:
        optimizer = torch.optim.SGD(model.parameters(), 1e-3)

        def step() -> None:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()

        return step

    with th.hook_stats(watched, th.find_layers(watched, leaves=True)) as stats:
        first = watched.conv1(x).detach().double()
        row = stats.rows()[0]
        np.testing.assert_allclose(
            [row.mean, row.sd], [first.mean().item(), first.std().item()], 1e-4, 1e-6
        )
        jobs = {"bare step": stepper(bare), "with statistics": stepper(watched)}
        compare(f"A training step of ResNet-50 on {rows} rows", jobs, 5 if IS_REHEARSAL else 31)


if __name__ == "__main__":
    resnet = th.load_model("timm/resnet50.a1_in1k", device=DEVICE)
    with tempfile.TemporaryDirectory() as home:
        files = write_photos(home, 512 if IS_REHEARSAL else 2048)
        if IS_REHEARSAL:
            photos(Sleeper(resnet), files, "A model that sleeps")
            photos_to_a_store(Sleeper(resnet), files)
        photos(resnet, files[:64] if IS_REHEARSAL else files, "Pooled ResNet-50 features")
    tokens(64 if IS_REHEARSAL else 16_384)
    training(4 if IS_REHEARSAL else 64)
