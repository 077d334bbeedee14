import copy
import json
import os
import pickle
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import timm
import torch
import transformers as hf

import torchhooks as th
from mock_hub import SECRET, serving
from tiny import IS_TRANSFORMERS_4, ids_of, tiny, tokenizer_folder
from torchhooks.hub import pretrained
from torchhooks.utils import packages
from toys import same

TEXTS = ["w1 w2", "w3 w4 w5 w6"]


def saved(model, folder):
    model.save_pretrained(folder)
    hf.AutoTokenizer.from_pretrained(tokenizer_folder().name).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    """At "v1" the words w1 and w2 have each other's ids, and pictures have another mean."""
    root, repositories = tmp_path_factory.mktemp("hub"), {}
    for revision, mean in (("main", 0.5), ("v1", 0.25)):
        text = saved(tiny("bert"), root / f"text-{revision}")
        if revision == "v1":
            file = text / "tokenizer.json"
            content = json.loads(file.read_text())
            words = content["model"]["vocab"]
            words["w1"], words["w2"] = words["w2"], words["w1"]
            file.write_text(json.dumps(content))
        vision = root / f"vision-{revision}"
        tiny("vit").save_pretrained(vision)
        hf.ViTImageProcessor(size=32, image_mean=[mean] * 3).save_pretrained(vision)
        network = timm.create_model("test_resnet", num_classes=2)
        network.fc.bias.data.fill_(mean)
        timm.models._hub.save_for_hf(network, root / f"timm-{revision}", safe_serialization=True)
        for kind in ("text", "vision", "timm"):
            repositories.setdefault(f"private/{kind}", {})[revision] = root / f"{kind}-{revision}"
    repositories["public/text"] = repositories["private/text"]
    sentences = saved(tiny("bert"), root / "sentences")
    (sentences / "sentence_bert_config.json").write_text('{"max_seq_length": 5}')
    repositories["public/sentences"] = {"main": sentences}
    with serving(repositories) as server:
        yield server


def printed_by(script, hub, folder):
    """Run a script against the hub with a cache of its own, and return the JSON that it prints."""
    env = {"HF_ENDPOINT": hub.url, "HF_HOME": str(folder / "home"), "no_proxy": "127.0.0.1"}
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(script), SECRET, hub.url],
        env=os.environ | env | {"PYTHONPATH": str(Path(th.__file__).parents[1])},
        cwd=folder,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_the_options_reach_every_part(hub, tmp_path):
    script = """
        import copy, json, pickle, sys, urllib.request, numpy, torchhooks as th
        white = th.as_images(numpy.ones((8, 8, 3)))

        def look(**options):
            names = (f"private/{kind}" for kind in ("text", "vision", "timm"))
            text, vision, timm = (th.load_model(n, cache_dir="cache", **options) for n in names)
            assert sys.argv[1].encode() not in pickle.dumps(text)
            ids = th.model_input(copy.deepcopy(text), "w1 w2")["input_ids"].tolist()
            th.model_input(text, th.as_texts("w1"))
            pixel = th.model_input(vision, white)["pixel_values"].max().item()
            return ids, round(pixel, 4), timm.fc.bias[0].item()

        found = [look(token=sys.argv[1], revision=revision) for revision in ("v1", None)]
        try:
            urllib.request.urlopen(sys.argv[2] + "/from/here/on/offline")
        except OSError:
            print(json.dumps([*found, look(revision="v1", local_files_only=True)]))
    """
    first, main = [[[1, 7, 6, 2]], 1.5, 0.25], [[[1, 6, 7, 2]], 1.0, 0.5]
    assert printed_by(script, hub, tmp_path) == [first, main, first]
    assert hub.requests[-1] == "/from/here/on/offline"
    assert not list((tmp_path / "home").rglob("models--*"))


def test_what_the_cache_knows_of_a_revision_and_a_limit_is_followed(hub, tmp_path):
    script = """
        import json, warnings, transformers as hf, torchhooks as th

        def ids(model, x):
            with warnings.catch_warnings(record=True) as caught:
                found = th.model_input(model, x)["input_ids"][0].tolist()
            return found, [getattr(each.message, "kind", None) for each in caught]

        found = [ids(hf.AutoModel.from_pretrained("public/text", revision="v1"), "w1 w2")]
        hf.AutoModel.from_pretrained("public/text")
        found += [ids(hf.AutoModel.from_pretrained("public/text", revision="v1"), "w1 w2")]
        ids(th.load_model("public/sentences"), "w1")
        offline = th.load_model("public/sentences", local_files_only=True)
        print(json.dumps([*found, ids(offline, th.as_texts("w1 " * 9))]))
    """
    alone, beside_main, offline = printed_by(script, hub, tmp_path)
    assert alone == [[1, 7, 6, 2], []]
    assert beside_main == (alone if IS_TRANSFORMERS_4 else [[1, 6, 7, 2], ["revision"]])
    assert offline == [[1, 6, 6, 6, 2], ["truncated"]]


def test_code_that_comes_with_a_model_is_not_run(tmp_path):
    folder, mark = saved(tiny("gpt2", "AutoModelForCausalLM"), tmp_path / "m"), tmp_path / "ran"
    (folder / "custom_generate").mkdir()
    code = f"open({str(mark)!r}, 'w')\ndef generate(model, **options): ..."
    (folder / "custom_generate" / "generate.py").write_text(code)
    model = th.load_model(folder)
    assert model.generate(ids_of("w1"), max_new_tokens=1).shape == (1, 4)
    assert not mark.exists()
    assert hf.GenerationMixin.load_custom_generate.__name__ == "load_custom_generate"

    config = json.loads((folder / "config.json").read_text())
    for asks in ({"_attn_implementation_internal": "a/kernel"}, {"x": {"trust_remote_code": True}}):
        (folder / "config.json").write_text(json.dumps(config | asks))
        with pytest.raises(th.ModelError, match="asks for code"):
            th.load_model(folder)


def test_half_precision_files_load_as_float32_where_they_fit(tmp_path, monkeypatch):
    half = tiny("llama").bfloat16()
    saved(half, tmp_path)
    model = th.load_model(tmp_path)
    same(model.norm.weight, half.norm.weight.float())
    assert th.load_model(tmp_path, pretrained=False).dtype == torch.float32
    for dtype in ("bfloat16", "auto", torch.bfloat16):
        assert th.load_model(tmp_path, dtype=dtype).dtype == torch.bfloat16
    assert th.load_model("test_resnet", pretrained=False, dtype="float64").fc.bias.itemsize == 8
    monkeypatch.setattr(pretrained, "total_memory", lambda: 3 * th.count_params(half))
    with pytest.warns(th.TorchhooksWarning, match="keeps the precision"):
        assert th.load_model(tmp_path).dtype == torch.bfloat16


@pytest.mark.parametrize(
    "name", ["timm/resnet18.a1_in1k", "sentence-transformers/all-MiniLM-L6-v2"]
)
def test_random_weights_differ_unless_seeded(name):
    def weights(**options):
        return next(th.load_model(name, **options).parameters())

    th.set_seed(3)
    first, second = weights(pretrained=False), weights(pretrained=False)
    th.set_seed(3)
    assert not any(torch.equal(first, other) for other in (second, weights()))
    same(weights(pretrained=False), first)


def test_a_seed_repeats_a_new_head_and_shuffling():
    def draw(seed):
        th.set_seed(seed)
        head = th.load_model("timm/resnet18.a1_in1k", num_classes=2).fc
        runner = th.Runner(head, "mse", torch.optim.SGD(head.parameters(), 0.01))
        x, y = torch.eye(512)[:9], torch.arange(18.0).view(9, 2)
        return [batch["loss"] for batch in th.run_batches(runner, x, y, 2, 2, shuffle=True)]

    assert draw(-1) == draw(-1) != draw(2)


@pytest.fixture
def offloaded(tmp_path):
    saved(tiny("llama", "AutoModelForCausalLM"), tmp_path / "m")
    places = dict.fromkeys(("model.embed_tokens", "model.layers.0", "lm_head"), "disk")
    places |= dict.fromkeys(("model.layers.1", "model.norm", "model.rotary_emb"), "cpu")
    model = th.load_model(tmp_path / "m", device_map=places, offload_folder=str(tmp_path / "o"))
    assert model.lm_head.weight.is_meta
    return model, th.load_model(tmp_path / "m")


def test_an_offloaded_model_gives_the_values_of_a_whole_one(offloaded, tmp_path):
    model, whole = offloaded
    layers, texts = ["model.layers.0.mlp", "model.layers.1"], TEXTS * 5
    for job in (th.extract_activations, th.layer_gradients):
        found, expected = job(model, texts, layers), job(whole, texts, layers)
        torch.testing.assert_close(dict(found), dict(expected), equal_nan=True)
        assert th.axes(found) == th.axes(expected)
    same(th.run_model(model, TEXTS).logits, th.run_model(whole, TEXTS).logits)
    assert th.layer_info(model, TEXTS).totals == th.layer_info(whole, TEXTS).totals
    for shard, either in enumerate(offloaded):
        th.extract_activations(either, texts * 4, layers, path=tmp_path / "s", shard=(shard, 2))
    assert len(th.read_activations(tmp_path / "s")[layers[0]]) == 40
    assert model.lm_head.weight.is_meta


def test_what_needs_offloaded_weights_is_refused(offloaded):
    model = offloaded[0]
    for attempt in (
        lambda: th.Snapshot(model),
        lambda: th.per_sample_norms(model, TEXTS, None, lambda out, _: out.logits.sum()),
        lambda: th.Runner(model, "mse", torch.optim.SGD(model.parameters(), 0.1)),
    ):
        with pytest.raises(th.TorchhooksError, match=r"(?i)offloaded"):
            attempt()


def test_a_loaded_model_pickles_without_this_package(minilm):
    assert b"torchhooks." not in pickle.dumps(copy.deepcopy(minilm.pooler)) + pickle.dumps(
        vars(minilm)["torchhooks_files"]
    )


def test_the_floors_are_those_of_the_python_package():
    declared = Path(__file__).parents[2].joinpath("pyproject.toml").read_text()
    assert all(f'"{name}>={floor}"' in declared for name, floor in packages.floors().items())
    oldest = Path(__file__).parents[2].joinpath("tools", "environment-oldest.yml").read_text()
    for name, floor in packages.floors().items():
        assert re.search(rf"- {name}==?{floor}(\.0)*(=|$)", oldest, re.MULTILINE)
    with pytest.raises(th.MissingPackageError, match=r"pip install 'soxr>=[\d.]+'"):
        packages.require("no_such_module", "soxr")
