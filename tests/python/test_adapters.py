"""PEFT adapters and torchvision's models, against those libraries themselves."""

import copy
import json

import peft
import pytest
import safetensors.torch
import torch
import transformers as hf
from PIL import Image
from torch import nn
from torch.testing import assert_close as same
from torchvision import models

import torchhooks as th
from tiny import tiny

TEXTS = ["w1 w2 w3", "w4 w5"]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("base"), tiny("llama", "AutoModelForCausalLM")
    model.save_pretrained(folder)
    hf.AutoTokenizer.from_pretrained(model.name_or_path).save_pretrained(folder)
    return folder


def adapted(model, folder, config):
    model = peft.get_peft_model(model, config)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data.normal_(std=0.3)
    model.save_pretrained(folder)
    return model.eval()


def lora(base, folder, **options):
    model = hf.AutoModelForCausalLM.from_pretrained(base)
    return adapted(model, folder, peft.LoraConfig(r=2, **options))


@pytest.mark.parametrize(
    "options",
    [
        {"task_type": "CAUSAL_LM"},
        {"use_dora": True, "modules_to_save": ["norm"]},
        {"target_modules": ["embed_tokens", "up_proj"]},
    ],
)
def test_an_adapter_gives_what_peft_gives_under_the_bases_names(base, tmp_path, options):
    expected = lora(base, tmp_path, **options)
    model, plain = th.load_model(tmp_path), th.load_model(base)
    ids = th.model_input(model, TEXTS[0])["input_ids"]
    same(th.run_model(model, TEXTS[0]).logits, expected(ids).logits)
    assert not torch.allclose(plain(ids).logits, expected(ids).logits, atol=1e-3)
    assert th.find_layers(model, "model.layers.*") == ["model.layers.0", "model.layers.1"]
    scores = expected(ids).logits[0, -2].log_softmax(0)[ids[0, -1]].item()
    assert th.logit_lens(model, TEXTS[0], int(ids[0, -1]), positions=-2)[-1].probability == (
        pytest.approx(torch.tensor(scores).exp().item(), rel=1e-4)
    )


def test_a_classifiers_adapter_brings_its_head(base, tmp_path):
    model = hf.AutoModelForSequenceClassification.from_pretrained(base, num_labels=3)
    expected = adapted(model, tmp_path, peft.LoraConfig(task_type="SEQ_CLS"))
    ids = torch.tensor([[1, 6, 7]])
    same(th.load_model(tmp_path)(ids).logits, expected(ids).logits)


def test_an_adapter_for_the_users_own_model_needs_it_and_leaves_it_alone(tmp_path):
    model, x = nn.Sequential(nn.Linear(3, 2)), torch.randn(2, 3)
    expected = adapted(copy.deepcopy(model), tmp_path, peft.LoraConfig(target_modules=["0"]))
    with pytest.raises(th.ModelError, match="does not name its base model"):
        th.load_model(tmp_path)
    same(th.load_model(tmp_path, architecture=model)(x), expected(x))
    assert type(model[0]) is nn.Linear
    with pytest.raises(th.ArgumentError, match="base model with its weights"):
        th.load_model(tmp_path, architecture=lambda: nn.Sequential(nn.Linear(3, 2)))


def test_an_adapter_never_loads_in_part(base, tmp_path):
    lora(base, tmp_path)
    file = tmp_path / "adapter_model.safetensors"
    state = {key: value.clone() for key, value in safetensors.torch.load_file(file).items()}
    first, second = list(state)[:2]
    state["base_model.model.stray.weight"], state[second] = state.pop(first), torch.ones(1, 1)
    safetensors.torch.save_file(state, file)
    with pytest.raises(th.ModelError, match=f"Missing.*{first}.*Extra.*stray.*shape.*{second}"):
        th.load_model(tmp_path)
    config = json.loads((tmp_path / "adapter_config.json").read_text())
    config["base_model_name_or_path"] = str(tmp_path / "gone")
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    with pytest.raises(th.ModelError, match="gone', the base model of the adapter"):
        th.load_model(tmp_path)


def test_virtual_tokens_are_refused(base, tmp_path):
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    adapted(hf.AutoModelForCausalLM.from_pretrained(base), tmp_path, config)
    with pytest.raises(th.ModelError, match="virtual tokens"):
        th.load_model(tmp_path)


def torchvisions(name, path, **args):
    model = models.get_model(name, **args).eval()
    torch.save(model.state_dict(), path)
    return model


def test_a_torchvision_model_has_its_weights_preprocessing_and_classes(tmp_path, photos):
    name, weights = "squeezenet1_1", models.SqueezeNet1_1_Weights.DEFAULT
    expected = torchvisions(name, tmp_path / "net.pth")
    model = th.load_model(tmp_path / "net.pth", architecture=f"torchvision.models.{name}")
    pixels = torch.stack([weights.transforms()(Image.open(photo)) for photo in photos])
    same(th.model_input(model, photos)["x"], pixels)
    same(th.run_model(model, photos), expected(pixels))
    assert th.class_names(model) == weights.meta["categories"]
    assert th.model_input(model, th.as_images(photos, size=64))["x"].shape == (4, 3, 64, 64)
    model.classifier[1] = nn.Conv2d(512, 2, 1)
    assert th.class_names(model) is None
    torchvisions(name, tmp_path / "net.pth", num_classes=2)
    options = {"architecture": models.squeezenet1_1, "args": {"num_classes": 2}}
    assert th.class_names(th.load_model(tmp_path / "net.pth", **options)) is None


@pytest.mark.parametrize("name", ["efficientnet_b0", "inception_v3", "lraspp_mobilenet_v3_large"])
def test_each_kind_of_preprocessing_is_torchvisions_own(name, photos):
    args = {"init_weights": False} if name == "inception_v3" else {}
    builder = models.get_model_builder(name)
    model = th.load_model(architecture=builder, args=args, pretrained=False)
    transform = models.get_model_weights(name).DEFAULT.transforms()
    (pixels,) = th.model_input(model, photos[2]).values()
    same(pixels[0], transform(Image.open(photos[2])))


def test_versions_that_prepare_pictures_differently_are_not_guessed_in_silence(tmp_path, photos):
    kinds, path = models.MobileNet_V2_Weights, tmp_path / "net.pth"
    torchvisions("mobilenet_v2", path)

    def check(path, version, **args):
        model = th.load_model(path, architecture="torchvision.models.mobilenet_v2", args=args)
        same(th.model_input(model, photos[0])["x"][0], version.transforms()(Image.open(photos[0])))

    with pytest.warns(th.TorchhooksWarning, match="prepared as for 'IMAGENET1K_V2'"):
        check(path, kinds.IMAGENET1K_V2)
    check(path, kinds.IMAGENET1K_V1, weights="IMAGENET1K_V1")
    published = path.rename(tmp_path / kinds.IMAGENET1K_V1.url.rpartition("/")[2])
    check(published, kinds.IMAGENET1K_V1)
    with pytest.raises(th.ArgumentError, match="`weights` must be one of 'IMAGENET1K_V1'"):
        check(published, None, weights="V3")


def test_without_a_file_torchvision_fetches_the_weights(tmp_path, monkeypatch):
    url = models.SqueezeNet1_1_Weights.DEFAULT.url
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))

    def offline(*args, **kwargs):
        raise OSError("no network")

    monkeypatch.setattr(torch.hub, "download_url_to_file", offline)
    with pytest.raises(th.ModelError, match=f"Could not download {url}"):
        th.load_model(architecture=models.squeezenet1_1)
    expected = torchvisions("squeezenet1_1", tmp_path / "hub/checkpoints" / url.rpartition("/")[2])
    same(th.load_model(architecture=models.squeezenet1_1).state_dict(), expected.state_dict())


def test_an_adapter_that_its_input_switches_on_is_refused(base, tmp_path):
    lora(base, tmp_path)
    settings = json.loads((file := tmp_path / "adapter_config.json").read_text())
    file.write_text(json.dumps(settings | {"alora_invocation_tokens": [5]}))
    with pytest.raises(th.ModelError, match="switched on by its input"):
        th.load_model(tmp_path)
    with pytest.raises(th.ModelError, match="Load its folder"):
        th.load_model(tmp_path / "adapter_model.safetensors")


def test_a_head_of_two_layers_has_the_classes_of_its_last(tmp_path):
    tiny("distilbert").save_pretrained(tmp_path / "base")
    model = hf.AutoModelForSequenceClassification.from_pretrained(tmp_path / "base", num_labels=3)
    config = peft.LoraConfig(task_type="SEQ_CLS", target_modules=["q_lin"])
    expected, ids = adapted(model, tmp_path / "adapter", config), torch.tensor([[1, 7, 2]])
    same(th.load_model(tmp_path / "adapter")(ids).logits, expected(ids).logits)
