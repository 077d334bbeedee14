"""Axis names, pools that rely on them, and token tables."""

import copy
import io
import pickle

import pytest
import timm
import torch
import transformers as hf
from torch import nn

import torchhooks as th
from tiny import tiny
from toys import FIXTURES, Net, same

MAPS = ("row", "channel", "height", "width")
TOKENS = ("row", "token", "feature")


def test_a_pretrained_resnet(resnet, photos):
    layers = ["act1", "layer4", "global_pool.pool", "global_pool", "fc", "fc:input"]
    with th.hook_outputs(resnet, layers=layers) as hooks:
        found = th.extract_activations(resnet, photos, layers)
    pooled = ("row", "channel")
    expected = dict(zip(layers, [MAPS, MAPS, MAPS, pooled, *[("row", "feature")] * 2], strict=True))
    assert th.axes(found) == th.axes(hooks) == expected
    assert th.axes(th.extract_activations(resnet, photos, "layer1", "spatial_max")) == {
        "layer1": pooled
    }


@pytest.mark.parametrize(
    ("order", "expected"),
    [((0, 1, 2, 3), MAPS), ((0, 2, 3, 1), ("row", "height", "width", "channel"))],
)
def test_equal_sizes_are_no_evidence(order, expected):
    move = Net(lambda m, maps: maps.permute(order).contiguous().relu())
    model, x = nn.Sequential(nn.Conv2d(4, 4, 1), move), torch.randn(4, 4, 4, 4)
    assert th.axes(th.extract_activations(model, x, "1"))["1"] == expected
    same(th.extract_activations(model, x, "1", "patch_mean")["1"], model[0](x).relu().mean((2, 3)))
    assert th.axes(th.extract_activations(move, x))["(model)"] == ("row", None, None, None)


def test_rows_that_the_model_moves_are_followed_even_if_the_sizes_are_equal():
    model, x = Net(lambda m, x: m.f(x.transpose(0, 1)), f=nn.Identity()), torch.randn(3, 3, 3)
    same(th.extract_activations(model, x)["f"], x)
    with th.Recorder(model), pytest.raises(th.CaptureError, match="batch_dim"):
        model(x)  # whose rows might have come second


def test_transformers():
    swin = timm.create_model("swin_tiny_patch4_window7_224", img_size=64, depths=(2, 2))
    found = th.extract_activations(swin, torch.randn(2, 3, 64, 64), "layers.1")
    assert th.axes(found) == {"layers.1": ("row", "height", "width", "channel")}
    bert = tiny("bert", attn_implementation="eager")
    texts, attention = ["w1", " ".join(["w2"] * 30)], "encoder.layer.0.attention.self"
    found = th.extract_activations(bert, texts, ["embeddings", attention], element={attention: 1})
    assert th.axes(found) == {"embeddings": TOKENS, attention: ("row", "head", "query", "key")}
    assert (~found[attention][0].isnan()).sum() == 2 * 3 * 3


def test_recurrent_layers_and_nested_values():
    model = Net(lambda m, x: m.rnn(x), rnn=nn.LSTM(2, 2, 2, batch_first=True))
    x = torch.randn(4, 2, 2)
    with th.hook_outputs(model) as hooks:
        model(x)
    assert th.axes(hooks) == {"rnn": [TOKENS, [(None, "row", "feature")] * 2]}
    same(th.run_model(model, x, batch_size=2)[1][0], model(x)[1][0])


def test_patch_mean_skips_class_and_register_tokens():
    sizes = {"hidden_size": 12, "num_hidden_layers": 1, "image_size": 32, "patch_size": 16}
    dino = hf.Dinov2WithRegistersModel(hf.Dinov2WithRegistersConfig(**sizes)).eval()
    deit = timm.create_model("deit_tiny_distilled_patch16_224", img_size=32, depth=1).eval()
    x = torch.randn(2, 3, 32, 32)
    for model, layer, tokens in (
        (dino, "layernorm", dino(x)[0]),
        (deit, "norm", deit.forward_features(x)),
    ):
        same(th.extract_activations(model, x, layer, "patch_mean")[layer], tokens[:, -4:].mean(1))
        with pytest.warns(th.TorchhooksWarning, match="looks like the tokens.*patch_mean"):
            th.extract_activations(model, x, layer, "spatial_mean")
    with pytest.warns(th.TorchhooksWarning, match="no patches"):
        th.extract_activations(tiny("bert"), "w1", "encoder", "patch_mean")


def test_a_token_table(minilm):
    text = "Naïve  cats, purring"
    found = th.extract_activations(minilm, ["", text], "pooler", row_names=["none", "cats"])
    table = [(t.row, t.position, t.token, t.word, t.start, t.end) for t in th.token_table(found)]
    assert table == [
        (0, 0, "[CLS]", None, None, None),
        (0, 1, "[SEP]", None, None, None),
        (1, 0, "[CLS]", None, None, None),
        (1, 1, "naive", 0, 0, 5),
        (1, 2, "cats", 1, 7, 11),
        (1, 3, ",", 1, 11, 12),
        (1, 4, "pu", 2, 13, 15),
        (1, 5, "##rring", 2, 15, 20),
        (1, 6, "[SEP]", None, None, None),
    ]
    assert th.token_table(found)[0][3::4] == (101, "none")


def test_a_character_that_spans_several_tokens(gpt2, tmp_path):
    found = th.extract_activations(gpt2, ["東 x", "a 東"], "transformer.wte")
    assert found.tokens == [["東", "東", " x"], ["a", " 東", "東", "東"]]
    hf.ByT5Tokenizer().save_pretrained(tmp_path)  # which gives no offsets
    model = tiny("t5", vocab_size=384)
    model.config.name_or_path = str(tmp_path)
    table = th.token_table(th.extract_activations(model, "é a", "encoder"))
    assert [(t.token, t.start, t.word) for t in table] == [
        *[("é", 0, 0)] * 2,
        (" ", 1, 1),
        ("a", 2, 1),
        ("</s>", None, None),
    ]


def test_stores_keep_axes_and_tokens(tmp_path):
    model, texts = tiny("bert"), [f"w{row} " * (row % 3 + 1) for row in range(40)]
    found = th.extract_activations(model, texts, "encoder")
    th.extract_activations(model, texts, "encoder", path=tmp_path / "a")
    th.write_activations(found, tmp_path / "b")
    for path in (tmp_path / "a", tmp_path / "b"):
        assert (th.axes(path), th.token_table(path)) == ({"encoder": TOKENS}, th.token_table(found))
        some = th.read_activations(path, rows=[39, 1, 39])
        assert some.tokens == [found.tokens[row] for row in (39, 1, 39)]


def test_a_store_that_has_neither():
    assert th.axes(FIXTURES / "store-v1") == {"layer.1": ("row", None, None)}
    with pytest.raises(th.ArgumentError, match="no tokens"):
        th.token_table(FIXTURES / "store-v1")


def test_labels_survive_saving_and_results_that_were_plain_still_load_without_trust():
    model = tiny("bert", "AutoModelForSequenceClassification")
    with th.hook_outputs(model, layers="bert.embeddings") as hooks:
        gradients = th.layer_gradients(model, ["w1", "w2 w3"], "bert.embeddings")
    for result in (gradients, th.activations(hooks)):
        torch.save(result, file := io.BytesIO())
        file.seek(0)
        loaded = torch.load(file, weights_only=True)
        assert th.axes(loaded) == {"bert.embeddings": TOKENS}
        assert th.token_table(loaded) == th.token_table(gradients)
    found = th.extract_activations(model, "w1", "bert.embeddings")
    for twin in (pickle.loads(pickle.dumps(found)), copy.deepcopy(found)):
        assert (type(twin), th.axes(twin)) == (th.Activations, th.axes(found))


def test_what_a_dry_run_found_goes_with_the_layers_it_was_about():
    model, x = nn.Sequential(nn.Conv2d(3, 3, 1), nn.Identity(), nn.ReLU()), torch.ones(2, 3, 3, 3)
    assert th.axes(th.extract_activations(model, x, "2"))["2"] == MAPS
    model[1] = Net(lambda m, maps: maps.movedim(1, 3))
    assert th.axes(th.extract_activations(model, x, "2"))["2"][3] == "channel"


def test_a_store_with_both_opens():
    path = FIXTURES / "store-v1-labelled"
    assert th.axes(path) == {"encoder": TOKENS}
    assert th.token_table(path)[1] == (0, 1, "w1", 6, 0, 0, 2, "a")


def test_patch_tokens_know_their_grid(tmp_path):
    def forward(model, x):
        patches = model.embed(x).flatten(2).mT
        return model.mix(torch.cat([torch.zeros_like(patches[:, :2]), patches], 1))

    model = Net(forward, embed=nn.Conv2d(3, 5, 4, 4), mix=nn.Linear(5, 5))
    wide = torch.randn(3, 3, 8, 24)
    store = th.extract_activations(model, wide, path=tmp_path / "s")
    assert th.read_activations(store).patch_grids == {"mix": [2, 6, 2]}
    assert th.extract_activations(model, wide.mT).patch_grids in (None, {"mix": [6, 2, 2]})
    assert th.extract_activations(model, wide, pool="patch_mean").patch_grids is None
