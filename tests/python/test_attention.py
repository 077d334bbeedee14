import math

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import torchhooks as th
from patterns import eager, own_weights, real, verdict
from tiny import ids_of, tiny
from toys import Net, same

PARTS = ("query", "key", "value", "pattern", "heads")
CLOSE = {"atol": 2e-5, "rtol": 1e-3}


def reference(q, k, v, allowed, change=lambda part, value: value):
    q, k, v = change("query", q), change("key", k), change("value", v)
    scores = (q @ k.mT / math.sqrt(q.shape[-1])).masked_fill(~allowed, -torch.inf)
    return change("heads", change("pattern", scores.softmax(-1)) @ v)


def fused(q, k, v, allowed):
    return F.scaled_dot_product_attention(q, k, v, allowed)


def in_place(q, k, v, allowed):
    scores = (q * q.shape[-1] ** -0.5) @ k.transpose(-1, -2)
    scores[..., ~allowed] = -torch.inf
    return F.dropout(scores.softmax(dim=-1), 0.5, training=False).matmul(v)


def folded(q, k, v, allowed):
    bias = torch.zeros(allowed.shape).masked_fill(~allowed, -torch.inf)
    scores = bias.baddbmm(q.flatten(0, 1), k.flatten(0, 1).mT, alpha=q.shape[-1] ** -0.5)
    return torch.bmm(torch.softmax(scores, 2), v.flatten(0, 1)).view(q.shape)


def by_einsum(q, k, v, allowed):
    scores = torch.einsum("bihd,bhjd->bhij", q.transpose(1, 2), k) / q.shape[-1] ** 0.5
    weights = scores.masked_fill_(~allowed, -torch.inf).softmax(-1)
    return torch.einsum("...ij,...jd->...di", weights, v).mT


class Attention(nn.Module):
    def __init__(self, way):
        super().__init__()
        self.way, self.qkv = way, nn.Linear(6, 18)

    def operands(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, 2, 3)).permute(2, 0, 3, 1, 4)
        return q, k, v, torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).tril()

    def forward(self, x):
        return self.way(*self.operands(x)).sin().sum((1, 2))


@pytest.fixture(params=[fused, in_place, folded, by_einsum])
def model(request):
    return nn.Sequential(Attention(request.param))


X = torch.randn(4, 5, 6, generator=torch.Generator().manual_seed(0))


def test_all_five_parts_and_their_gradients(model):
    expected, plain = {}, model(X)

    def keep(part, value):
        expected[part] = value.view_as(value)
        return expected[part]

    total = reference(*model[0].operands(X), keep).sin().sum((1, 2))[:, 1].sum()
    slopes = dict(zip(expected, torch.autograd.grad(total, list(expected.values())), strict=True))
    addresses = [f"0:{part}" for part in PARTS]
    with th.hook_outputs(model, layers=addresses) as hooks:
        assert torch.equal(model(X), plain)
    extracted = th.extract_activations(model, X, addresses, batch_size=3)
    for part in PARTS:
        same(th.activations(hooks)[f"0:{part}"], expected[part], **CLOSE)
        same(extracted[f"0:{part}"], expected[part], **CLOSE)
        for layers in (addresses, f"0:{part}"):
            same(th.layer_gradients(model, X, layers, 1)[f"0:{part}"], slopes[part], **CLOSE)
    assert th.axes(extracted)["0:pattern"] == ("row", "head", "query", "key")
    assert th.axes(extracted)["0:key"] == ("row", "head", "token", "feature")


@pytest.mark.parametrize("part", PARTS)
def test_each_part_can_be_edited(model, part):
    def change(name, value):
        return value.index_fill(1, torch.tensor([1]), 0.25) if name == part else value

    expected = reference(*model[0].operands(X), change)
    with (
        th.hook_outputs(model, layers="0:heads") as hooks,
        th.hook_ablate(model, f"(model):{part}", 1, value=0.25),
    ):
        same(model(X), expected.sin().sum((1, 2)), **CLOSE)
    same(hooks.stored[0], expected, **CLOSE)


class Call(nn.Module):
    def forward(self, function, *args, **kwargs):
        return function(*args, **kwargs)


@given(
    st.integers(1, 4),
    st.integers(1, 5),
    st.sampled_from([1, 2, 4]),
    st.sampled_from(["none", "causal", "bool", "added"]),
    st.sampled_from([None, 0.3]),
)
def test_the_fused_kernels_weights_are_rebuilt(queries, keys, groups, kind, scale):
    q, k = torch.randn(2, 4, queries, 3), torch.randn(2, groups, keys, 3)
    allowed = torch.rand(2, 1, queries, keys) > 0.5
    bias = torch.randn(4, queries, keys).masked_fill(~allowed[0], -torch.inf)
    options = {"attn_mask": {"bool": allowed, "added": bias}.get(kind), "scale": scale}
    options |= {"is_causal": kind == "causal", "enable_gqa": True}
    model, unit = Call(), torch.eye(keys).expand(2, groups, -1, -1)
    with th.hook_outputs(model, layers="(model):pattern") as hooks:
        model(F.scaled_dot_product_attention, q, k, torch.randn_like(k), **options)
    same(hooks.stored[0], F.scaled_dot_product_attention(q, k, unit, **options), **CLOSE)


@pytest.mark.parametrize("triangle", ["causal_lower_right", "causal_upper_left"])
def test_a_causal_bias_stands_for_its_triangle(triangle):
    from torch.nn.attention import bias

    model, q, k = Call(), torch.randn(2, 2, 3, 4), torch.randn(2, 2, 5, 4)
    mask, unit = getattr(bias, triangle)(3, 5), torch.eye(5).expand(2, 2, -1, -1)
    with th.hook_outputs(model, layers="(model):pattern") as hooks:
        model(lambda *parts: F.scaled_dot_product_attention(*parts, mask), q, k, k)
    same(hooks.stored[0], F.scaled_dot_product_attention(q, k, unit, mask), **CLOSE)


def test_a_kernel_may_round_as_the_users_precision_allows():
    class Rounding(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            result = super().__torch_function__(func, types, args, kwargs)
            return result * (1 + 2**-10) if func is F.scaled_dot_product_attention else result

    model, x = Call(), X[None].as_subclass(Rounding)
    with th.hook_outputs(model, layers="(model):pattern") as hooks:
        with pytest.raises(th.CaptureError, match="own output"):
            model(F.scaled_dot_product_attention, x, x, x)
        torch.set_float32_matmul_precision("high")
        try:
            model(F.scaled_dot_product_attention, x, x, x)
        finally:
            torch.set_float32_matmul_precision("highest")
    same(hooks.stored[0][0], (X @ X.mT / math.sqrt(X.shape[-1])).softmax(-1), atol=1e-2, rtol=0)


def test_weights_that_do_not_give_the_output_are_refused():
    class Capped(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            result = super().__torch_function__(func, types, args, kwargs)
            return result.tanh() if func is F.scaled_dot_product_attention else result

    model, x = Call(), X[None].as_subclass(Capped)
    with th.hook_outputs(model, layers="(model):pattern"):  # noqa: SIM117
        with pytest.raises(th.CaptureError, match=r"own output.*eager"):
            model(F.scaled_dot_product_attention, x, x, x)


@pytest.mark.parametrize("batch_first", [True, False])
def test_torchs_encoder_in_a_padded_batch(batch_first):
    layer = nn.TransformerEncoderLayer(6, 2, 8, batch_first=batch_first)
    model = nn.TransformerEncoder(layer, 2, enable_nested_tensor=batch_first).eval()
    padding = torch.arange(5) >= torch.tensor([[4], [2], [3], [4]])
    x = {"src": X if batch_first else X.transpose(0, 1), "src_key_padding_mask": padding}
    with torch.no_grad():
        plain = model(**x)
        with th.Recorder(model, ["layers.0:pattern", "layers.1.self_attn:pattern"]) as recorder:
            watched = model(**x)
    kept = ~padding if batch_first else ~padding.T
    same(watched[kept], plain[kept], **CLOSE)
    for row, gaps in enumerate(padding):
        tokens = X[row, ~gaps]
        for layer, found in zip(model.layers, recorder.data.values(), strict=True):
            expected = layer.self_attn(tokens, tokens, tokens, average_attn_weights=False)[1]
            same(real(found[row]), expected, **CLOSE)
            tokens = layer(tokens)


def test_multi_head_attention_gives_the_same_parts_with_or_without_weights():
    model, found = nn.MultiheadAttention(6, 2), []
    for need_weights in (True, False):
        with th.hook_outputs(model, layers=[f"(model):{part}" for part in PARTS]) as hooks:
            model(X, X[:3], X[:3], need_weights=need_weights)
        found.append(dict(th.activations(hooks)))
    torch.testing.assert_close(*found)
    same(found[0]["(model):pattern"], model(X, X[:3], X[:3], average_attn_weights=False)[1])


@pytest.mark.parametrize(
    "name", ["bloom", "deberta-v2", "gemma2", "gpt_oss", "mixtral", "t5", "xlnet", "jetmoe"]
)
def test_patterns_equal_the_eager_weights(name):
    assert verdict(tiny(name)) == "right"


def test_what_cannot_be_read_names_the_way_out():
    for model, layer, message in (
        (tiny("longformer"), "encoder.layer.0:pattern", "no softmax in it multiplies values"),
        (tiny("longt5"), "encoder.block.0:pattern", "within chunks"),
        (tiny("xlnet"), "layer.0:query", "not one product of queries and keys"),
        (tiny("t5"), "decoder.block.0:pattern", r"several attentions.*EncDecAttention:pattern"),
    ):
        with pytest.raises(th.CaptureError, match=message):
            th.extract_activations(model, ["w1 w2"], layer)
    with pytest.raises(th.CaptureError, match="No attention"):
        th.attention_maps(tiny("mamba"), "w1")


def test_heads_that_come_before_the_rows_are_not_taken_for_rows():
    def heads_first(q, k, v, allowed):
        q, k, v = (torch.cat(each.unbind(1)) for each in (q, k, v))
        return torch.stack(((q @ k.mT).softmax(-1) @ v).chunk(2), 1)

    with pytest.raises(th.CaptureError, match="not the batch"):
        th.extract_activations(Attention(heads_first), X, "(model):pattern")


@pytest.mark.parametrize("window", [None, 3])
def test_cached_generation_with_grouped_keys_and_left_padding(window):
    options = {"num_attention_heads": 4, "sliding_window": window}
    model = tiny("mistral", "AutoModelForCausalLM", **options)
    ids = torch.cat([ids_of("w1 w2 w3"), F.pad(ids_of("w4"), (2, 0))])
    asked = {"attention_mask": (ids > 0).long(), "min_new_tokens": 3, "max_new_tokens": 3}
    own = eager(model).generate(ids, **asked, output_attentions=True, return_dict_in_generate=True)
    steps = []
    with th.Hooks(model, lambda m, i, o: steps.append(o), layers="model.layers.1:pattern"):
        same(model.generate(ids, **asked), own.sequences)
    for found, expected in zip(steps[1:], own.attentions[1:], strict=True):
        same(found, expected[1], **CLOSE)
    with th.Recorder(model, "model.layers.1:pattern") as recorder:
        model.generate(ids, **asked)
    last = recorder.data["model.layers.1:pattern"][-2:, :, 0]
    same(last.nansum(-1), torch.ones(2, 4))
    assert (~last[1, 0].isnan()).sum() == (window or 5)


SENTENCES = ["The cat sat.", "A much longer sentence needs the other to be padded."]


def assert_rows_alone(model, x, rows):
    found, reference_model = th.attention_maps(model, x), eager(model)
    with th.Recorder(model, list(found)) as recorder:
        th.run_model(model, x)
    for row, alone in enumerate(rows):
        expected = own_weights(reference_model, **th.model_input(model, alone))
        for maps in (found, recorder.data):
            for values, weights in zip(maps.values(), expected, strict=True):
                ours = real(values[row])
                same(ours, weights[tuple(map(slice, ours.shape))], atol=1e-4, rtol=1e-3)
    return found


@pytest.mark.parametrize(
    "name",
    [
        "distilbert/distilgpt2",
        "sentence-transformers/all-MiniLM-L6-v2",
        "HuggingFaceTB/SmolLM2-135M-Instruct",
    ],
)
def test_pretrained_text_models(name):
    found = assert_rows_alone(th.load_model(name, num_hidden_layers=3), SENTENCES, SENTENCES)
    first = next(iter(found.values()))
    assert real(first[0]).shape[1:] == (len(found.tokens[0]),) * 2


def test_t5_has_three_kinds():
    targets = ["Die Katze saß da.", "Nein"]
    rows = [th.as_texts(text, decoder=own) for text, own in zip(SENTENCES, targets, strict=True)]
    model = th.load_model("google-t5/t5-small", num_layers=2, num_decoder_layers=2)
    found = assert_rows_alone(model, th.as_texts(SENTENCES, decoder=targets), rows)
    assert set(found.sides.values()) == {("text",) * 2, ("decoder",) * 2, ("decoder", "text")}
    with pytest.raises(th.ArgumentError, match="one sequence"):
        th.attention_rollout(found)


def test_whisper_attends_over_the_sounds_own_frames(brief_whisper):
    sounds = [np.sin(np.arange(size) / 3) for size in (8000, 3200)]
    model, x = brief_whisper, th.as_sounds(sounds, 16000)
    layers = ["model.encoder.layers.0", "model.decoder.layers.3"]
    found = th.attention_maps(model, x, layers)
    expected = own_weights(eager(model), **th.model_input(model, th.as_sounds(sounds[1], 16000)))
    shapes = [(6, 10, 10), (6, 1, 1), (6, 1, 10)]
    for values, place, shape in zip(found.values(), (0, -2, -1), shapes, strict=True):
        same(real(values[1]), expected[place][tuple(map(slice, shape))], atol=1e-4, rtol=1e-3)


def test_vision_transformers_know_their_patch_grid(photos):
    model = th.load_model("facebook/dinov2-small", num_hidden_layers=2)
    found = assert_rows_alone(model, photos[:2], photos[:2])
    assert found.patches == {"height": 16, "width": 16, "before": 1}
    registers = tiny("dinov2_with_registers", num_register_tokens=4)
    found = th.attention_maps(registers, torch.rand(1, 3, 32, 48))
    assert found.patches == {"height": 2, "width": 3, "before": 5}


def test_turning_a_head_off_is_zeroing_its_rows_of_the_projection():
    model = tiny("gpt2")
    with th.hook_ablate(model, "h.0.attn:heads", 1):
        found = th.run_model(model, "w1 w2")[0]
    model.h[0].attn.c_proj.weight.data[16:] = 0
    same(found, model(ids_of("w1 w2"))[0])


def test_rollout_by_hand():
    first = torch.tensor([[[1.0, 0], [1, 0]], [[1, 0], [0, 1]]])
    second = torch.tensor([[[0.0, 1], [0, 1]]])
    maps = {n: F.pad(m[None], (0, 1, 0, 1), value=torch.nan) for n, m in enumerate((first, second))}
    expected = F.pad(torch.tensor([[[0.625, 0.375], [0.25, 0.75]]]), (0, 1, 0, 1), value=torch.nan)
    same(th.attention_rollout(maps), expected, equal_nan=True)


@pytest.mark.parametrize("padded", ["attention_mask", "decoder_attention_mask"])
def test_a_mask_stays_with_its_own_sequence_when_the_other_is_as_long(padded):
    model, ids = tiny("t5"), torch.arange(5, 13).reshape(2, 4)
    x = {"input_ids": ids, "decoder_input_ids": ids + 1, padded: torch.ones(2, 4).long()}
    x[padded][1, 2:] = 0
    text, decoder = (2, 4) if padded == "attention_mask" else (4, 2)
    shapes = [tuple(real(own[1]).shape[1:]) for own in th.attention_maps(model, x).values()]
    assert set(shapes) == {(text, text), (decoder, decoder), (decoder, text)}
    block = th.extract_activations(model, x, "decoder.block.0")["decoder.block.0"]
    assert int(block[1, :, 0].isfinite().sum()) == decoder


@pytest.mark.parametrize("part", ["heads", "pattern"])
def test_token_pools_keep_the_heads(part):
    model, texts, layer = tiny("gpt2"), ["w1 w2 w3", "w4 w5"], f"h.0.attn:{part}"
    whole = th.extract_activations(model, texts[1], layer)[layer][0]
    for pool, expected in (("last_token", whole[:, -1]), ("token_mean", whole.mean(1))):
        found = th.extract_activations(model, texts, layer, pool=pool)
        same(found[layer][1, :, : expected.shape[1]], expected)
        assert found.axis_names[layer][:2] == ("row", "head")


def test_grad_cam_draws_heads_on_the_patch_grid_and_refuses_a_pattern():
    model = timm.create_model(
        "vit_tiny_patch16_224", img_size=48, depth=2, embed_dim=12, num_classes=3
    ).eval()
    x = torch.rand(2, 3, 48, 48)
    found, expected = (
        torch.cat([th.grad_cam(model, x, layer, th.versus(*pair)) for pair in ((0, 1), (1, 0))])
        for layer in ("blocks.0.attn:heads", "blocks.0.attn.proj:input")
    )
    same(found, expected)
    assert found.any()
    with pytest.raises(th.ShapeError, match="attention_maps"):
        th.grad_cam(model, x, "blocks.0.attn:pattern")


def test_an_attention_that_only_a_later_input_reaches_is_found():
    def forward(model, x):
        x = model.first(x)
        return model.second(x) if x.shape[1] > 3 else x

    def layer():
        return nn.TransformerEncoderLayer(4, 2, 4, batch_first=True)

    model = Net(forward, first=layer(), second=layer())
    assert [len(th.attention_maps(model, torch.randn(2, n, 4))) for n in (2, 5, 2)] == [1, 2, 1]
