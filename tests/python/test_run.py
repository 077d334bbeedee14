import json
import random

import numpy as np
import pandas as pd
import pytest
import timm
import torch
import transformers
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import torchhooks as th
from toys import Net, fingerprint, linear, python, rows, same


def noisy(m, x):
    m.count += 1
    random.random(), np.random.rand(), torch.rand(1)
    if x.shape[-1] == 5:
        raise KeyError("planted")
    return m.body(x.relu_())


@pytest.mark.parametrize(
    "look",
    [
        lambda model, x: th.run_model(model, x),
        lambda model, x: th.layer_info(model, x),
        lambda model, x: th.model_sizes(model, x.shape[-1]),
        lambda model, x: th.dummy_eval(model, x.shape[-1]),
        lambda model, x: th.extract_activations(model, x, batch_size=4),
        lambda model, x: th.layer_gradients(model, x),
        lambda model, x: th.per_sample_norms(model, x, [0] * 9, "cross_entropy"),
        lambda model, x: th.run_batches(th.Runner(model), x, shuffle=True),
    ],
)
def test_looking_changes_nothing_even_after_an_error(look):
    body = nn.Sequential(nn.Conv1d(1, 2, 1), nn.BatchNorm1d(2).eval(), nn.Dropout(), nn.Flatten())
    model = Net(noisy, body=body)
    model.register_buffer("count", torch.zeros(1))
    good, bad = torch.randn(9, 1, 4), torch.randn(9, 1, 5)

    def state():
        generators = random.getstate(), np.random.get_state()[1:3][1]
        return fingerprint(model), good.tolist(), generators

    before = state()
    look(model, good)
    with pytest.raises(KeyError, match="planted"):
        look(model, bad)
    assert state() == before


def test_numbers_become_what_the_model_takes():
    same(th.run_model(linear([[2]]).double(), np.array([[3]])), [[6]])
    same(th.run_model(linear([[2, 1]]), pd.DataFrame({"a": [3], "b": [True]})), [[7]])
    embed = nn.Embedding(5, 2)
    same(th.run_model(embed, np.array([4.0, 0.0])), embed.weight[[4, 0]])
    mixed = Net(lambda m, a, b: m.f(a) + m.embed(b), embed=embed, f=linear([[2]]))
    same(th.run_model(mixed, [np.array([[3.0]]), np.array([4.0])]), embed.weight[[4]] + 6)


def test_batches_and_loaders_join_in_order():
    x = rows(*range(7))
    loader = DataLoader(TensorDataset(x, x), batch_size=3, shuffle=True, drop_last=True)
    model = Net(lambda m, x: {"twice": x * 2, "none": None})
    for given, batch_size in ((x, 2), (loader, None)):
        output = th.run_model(model, given, batch_size)
        same(output["twice"], x * 2)
        assert output["none"] is None


def test_hooks_that_hold_only_the_last_batch_are_pointed_out():
    layer = linear([[2]])
    with th.hook_output(layer), pytest.warns(th.TorchhooksWarning, match="only the last"):
        th.run_model(layer, rows(1, 2, 3), batch_size=2)


def test_a_shape_error_names_the_layer():
    model = nn.Sequential(nn.Linear(2, 3), nn.Linear(4, 1))
    for look in (th.model_sizes, th.layer_info, lambda m: th.run_model(m, np.ones((1, 2)))):
        with pytest.raises(th.TorchhooksError, match=r"'1' \(Linear\) takes 4.*shape 1x3"):
            look(model)


def test_pretrained_resnet_matches_timm(resnet, photos):
    peer = timm.create_model("hf-hub:timm/resnet18.a1_in1k", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(peer))
    expected = peer(torch.stack([transform(Image.open(path).convert("RGB")) for path in photos]))
    output = th.run_model(resnet, photos)
    same(output, expected)
    assert not resnet.training
    assert th.class_names(resnet)[output[1].argmax()] == "espresso"


def test_models_load_from_local_folders(tmp_path, resnet, photos):
    timm.models._hub.save_for_hf(resnet, tmp_path / "timm é", safe_serialization=True)
    same(
        th.run_model(th.load_model(tmp_path / "timm é"), photos[0]), th.run_model(resnet, photos[0])
    )

    config = transformers.ViTConfig(hidden_size=12, num_hidden_layers=1, intermediate_size=8)
    peer = transformers.ViTForImageClassification(config).eval()
    processor = transformers.ViTImageProcessor()
    peer.save_pretrained(tmp_path / "vit"), processor.save_pretrained(tmp_path / "vit")
    expected = peer(**processor(Image.open(photos[0]), return_tensors="pt")).logits
    same(th.run_model(th.load_model(tmp_path / "vit"), photos[0]).logits, expected)
    assert len(th.class_names(th.load_model(tmp_path / "vit", num_labels=2))) == 2


def test_code_that_comes_with_a_model_is_never_run(tmp_path):
    config = {
        "model_type": "own",
        "auto_map": {"AutoConfig": "own.Config", "AutoModel": "own.Model"},
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    for options in ({}, {"trust_remote_code": True}):
        with pytest.raises(th.TorchhooksError, match="code"):
            th.load_model(tmp_path, **options)
    assert not (tmp_path / "ran").exists()


def test_an_encoder_decoder_takes_sentences():
    model = th.load_model("google-t5/t5-small")
    tokenizer = transformers.AutoTokenizer.from_pretrained("google-t5/t5-small")
    sentences = ["translate English to German: Good morning", "Hello"]
    start = torch.zeros(1, 1, dtype=torch.long)
    alone = model(**tokenizer("Hello", return_tensors="pt"), decoder_input_ids=start)
    same(th.run_model(model, sentences).logits[1:], alone.logits, atol=1e-3, rtol=1e-4)
    keys = "decoder.block.0.layer.1.EncDecAttention.k"  # follows the encoder's padding
    together, apart = (
        th.extract_activations(model, sentences, keys, "token_mean", n) for n in (2, 1)
    )
    same(together[keys], apart[keys], atol=1e-4, rtol=1e-4)


def test_importing_and_hooking_loads_no_heavy_library():
    code = (
        "import sys, torch, torchhooks as th; m = torch.nn.Linear(1, 1); h = th.hook_outputs(m);"
        "th.run_model(m, torch.ones(1));"
        "heavy = {'fastai', 'timm', 'transformers', 'pyarrow', 'torch._dynamo'};"
        "assert not heavy & set(sys.modules)"
    )
    assert python("-c", code).wait() == 0
