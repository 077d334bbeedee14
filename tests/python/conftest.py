import gc
import importlib
import os
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from hypothesis import settings

import torchhooks as th

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")

# The libraries hold very many objects, and each full collection would walk through them all.
gc.set_threshold(50_000)

# On import, filelock adds an audit hook, which Python then calls at every id() and every frame.
with mock.patch("sys.addaudithook"):
    importlib.import_module("filelock")


def pytest_collection_finish():
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def trimming(monkeypatch):
    """Tiny models take the way of large ones, in which the head gets only what is read."""
    monkeypatch.setattr("torchhooks.run.passes._FEW_LOGITS", 0)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def pytest_collection_modifyitems(items):
    """Leave out the tests that are marked for another system."""
    others = {"linux", "win32"} - {sys.platform}
    items[:] = [item for item in items if not any(map(item.get_closest_marker, others))]


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and os.environ.get("CI") and not item.get_closest_marker("gpu"):
        report.outcome = "failed"
    return report


@pytest.fixture(scope="session")
def photos():
    import skimage

    names = ("chelsea.png", "coffee.png", "rocket.jpg", "astronaut.png")
    return [str(Path(skimage.data_dir, name)) for name in names]


@pytest.fixture(scope="session")
def resnet():
    return th.load_model("timm/resnet18.a1_in1k")


@pytest.fixture(scope="session")
def minilm():
    return th.load_model("sentence-transformers/all-MiniLM-L6-v2")


@pytest.fixture(scope="session")
def gpt2():
    return th.load_model("distilbert/distilgpt2")


@pytest.fixture(scope="session")
def narrow_gpt2():
    """GPT-2's tokens and layer names with random weights, for tests that need no English."""
    torch.manual_seed(0)
    sizes = {"n_layer": 4, "n_embd": 48, "initializer_range": 0.2}
    return th.load_model("distilbert/distilgpt2", pretrained=False, **sizes)


@pytest.fixture(scope="session")
def smol():
    return th.load_model("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture(scope="session")
def vit():
    """Its first three blocks, which peers are compared on in a quarter of the time."""
    return th.load_model("google/vit-base-patch16-224", num_hidden_layers=3)


@pytest.fixture(scope="session")
def whisper():
    """With the first block of its encoder alone, as each runs on 1,500 frames."""
    return th.load_model("openai/whisper-tiny", encoder_layers=1)


@pytest.fixture(scope="session")
def brief_whisper(tmp_path_factory):
    """The same for sounds of up to three seconds, which take a tenth of the frames."""
    import transformers as hf

    name = "openai/whisper-tiny"
    model, folder = th.load_model(name, encoder_layers=1), tmp_path_factory.mktemp("whisper")
    model.config.max_source_positions = 150
    positions = model.model.encoder.embed_positions.weight
    positions.data = positions.data[:150].clone()
    model.save_pretrained(folder)
    hf.AutoTokenizer.from_pretrained(name).save_pretrained(folder)
    hf.WhisperFeatureExtractor(chunk_length=3).save_pretrained(folder)
    return th.load_model(folder)
