import math

import pytest
import torch
import transformers as hf
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import torchhooks as th
from tiny import WORDS, ids_of, tiny
from torchhooks.analyses.language import logits
from toys import hook_count, same

CLOSE = {"atol": 2e-4, "rtol": 1e-3}
SENTENCES = ["The horse raced past the barn fell.", "Zoé's unbelievable café, truly!", "No"]
TEXTS = ["w1 w2", "w3 w4 w5 w6 w7", "w8 w9 w10"]
CAUSAL = ["gpt2", "llama", "gemma2", "cohere", "granite", "opt", "mamba"]


def causal(name, **options):
    return tiny(name, "AutoModelForCausalLM", **options)


@pytest.fixture(scope="module")
def smol():
    """Its first six blocks of thirty."""
    return th.load_model("HuggingFaceTB/SmolLM2-135M-Instruct", num_hidden_layers=6)


@pytest.fixture(scope="module")
def distilbert():
    return th.load_model("distilbert/distilbert-base-uncased", n_layers=2)


def bits(lines):
    return torch.tensor([math.nan if line.surprisal is None else line.surprisal for line in lines])


def test_the_garden_path(gpt2):
    expected = [6.5576, 12.8779, 11.4158, 5.5978, 1.6800, 8.3627, 17.0265, 5.7821]
    same(bits(th.surprisal(gpt2, SENTENCES[0], "token")), expected, **CLOSE)
    words = th.surprisal(gpt2, SENTENCES[0])
    assert [line.text for line in words] == SENTENCES[0].split()
    same(bits(words), [*expected[:6], sum(expected[6:])], **CLOSE)
    regions = th.surprisal(gpt2, [["The horse", "", "raced"]], base=math.e)
    same(
        bits(regions) / math.log(2),
        [sum(expected[:2]), math.nan, expected[2]],
        equal_nan=True,
        **CLOSE,
    )
    assert th.surprisal(gpt2, ["", "No way"], start_token=False)[0][:5] == (1, 0, "No", None, None)


@pytest.mark.parametrize("name", ["gpt2", "smol"])
def test_surprisal_equals_minicons(name, request):
    from minicons import scorer

    model = request.getfixturevalue(name)
    tokenizer = hf.AutoTokenizer.from_pretrained(model.name_or_path)
    peer = scorer.IncrementalLMScorer(model, tokenizer=tokenizer)
    rows = [
        peer.token_score(text, True, base_two=True, bos_token=True)[0][1:] for text in SENTENCES
    ]
    expected = [score for row in rows for _, score in row]
    same(bits(th.surprisal(model, SENTENCES, "token")), expected, **CLOSE)


def test_spaces_after_equal_wordsprobability(gpt2, monkeypatch):
    from wordsprobability import get_surprisal_per_word
    from wordsprobability.models import bow_lm

    monkeypatch.setattr(bow_lm.EnglishGpt2Small, "model_name", gpt2.name_or_path)
    expected = get_surprisal_per_word("\n".join(SENTENCES), "gpt2-small").surprisal.tolist()
    found = th.surprisal(gpt2, SENTENCES, base=math.e, space="after")
    same(bits(found), expected, atol=2e-3, rtol=0)  # it counts the end token twice for a first word


def test_a_masked_model_equals_minicons(distilbert):
    from minicons import scorer

    tokenizer = hf.AutoTokenizer.from_pretrained(distilbert.name_or_path)
    if not hasattr(tokenizer, "batch_encode_plus"):  # as minicons knows it
        tokenizer.batch_encode_plus = tokenizer
    peer = scorer.MaskedLMScorer(distilbert, tokenizer=tokenizer)
    rows = peer.token_score(SENTENCES, True, base_two=True, PLL_metric="within_word_l2r")
    expected = [score for row in rows for _, score in row]
    same(bits(th.surprisal(distilbert, SENTENCES, "token")), expected, **CLOSE)


@pytest.fixture(scope="module")
def short():
    return causal("gpt2", n_positions=7, initializer_range=0.5)


def predicted(model, before):
    return model(torch.tensor([[1, *before]])).logits[0, -1].log_softmax(0) / math.log(2)


@given(words=st.lists(st.sampled_from(WORDS), min_size=1, max_size=16), context=st.integers(1, 6))
def test_long_texts_are_scored_in_windows(short, words, context):
    text = " ".join(words)
    ids = ids_of(text)[0, 1:-1].tolist()
    limited, whole = (th.surprisal(short, text, context=own) for own in (context, None))
    for at, token in enumerate(ids):
        logs = predicted(short, ids[max(at - context, 0) : at])
        assert limited[at].surprisal == pytest.approx(-logs[token].item(), abs=1e-3)
        assert limited[at].entropy == pytest.approx(-(2**logs @ logs).item(), abs=1e-3)
        seen = [at] if at <= 6 else range(3, 7)
        options = [-predicted(short, ids[at - count : at])[token].item() for count in seen]
        assert any(whole[at].surprisal == pytest.approx(own, abs=1e-3) for own in options)


def test_logits_are_made_in_slices_and_edits_apply(monkeypatch):
    model, widths = causal("gpt2"), []
    with th.hook_steer(model, "transformer.h.1", torch.randn(32)):
        expected = bits(th.surprisal(model, TEXTS))
        monkeypatch.setattr(logits, "_MOST_NUMBERS", 3 * 64)
        monkeypatch.setattr(logits, "widened", lambda part: widths.append(len(part)) or part)
        same(bits(th.surprisal(model, TEXTS)), expected)
        same(bits(th.surprisal(model, TEXTS, layer="transformer.h.1")), expected)
    assert max(widths) == 3 and not torch.allclose(bits(th.surprisal(model, TEXTS)), expected)
    assert not any("forward" in vars(module) for module in model.modules())


def test_surprisal_refuses_what_predicts_no_tokens():
    for model, message in ((tiny("bert"), "predicts no tokens"), (tiny("t5"), "encoder-decoder")):
        with pytest.raises(th.ModelError, match=message):
            th.surprisal(model, "w1")


def first(value):
    return value[0] if isinstance(value, tuple) else value


def changed(model, path, change, *args):
    """The model's logits with a plain hook."""

    def hook(module, inputs, output):
        new = change(first(output).clone())
        return (new, *output[1:]) if isinstance(output, tuple) else new

    with model.get_submodule(path).register_forward_hook(hook):
        output = model(*args)
    return getattr(output, "logits", output)


def value_at(model, path, *args):
    kept = []
    changed(model, path, lambda value: kept.append(value.clone()) or value, *args)
    return kept[0]


@pytest.mark.parametrize("name", CAUSAL)
def test_the_lens_lets_the_model_finish(name):
    model = causal(name)
    lines = th.logit_lens(model, TEXTS, k=2, positions=None)
    layers = list(dict.fromkeys(line.layer for line in lines))
    assert len(layers) == 2 and len(lines) == 2 * 2 * 16
    for line in lines[::5]:
        ids = ids_of(TEXTS[line.row])
        state = value_at(model, line.layer, ids)
        chances = changed(model, layers[-1], lambda _, own=state: own, ids)[
            0, line.position
        ].softmax(0)
        assert line.probability == pytest.approx(chances[line.id].item(), rel=1e-4)
        assert line.rank == (chances > chances[line.id]).sum() + 1
    assert hook_count(model) == 0


def test_the_lens_on_a_decoder_and_with_targets():
    model, x = tiny("t5", "AutoModelForSeq2SeqLM"), th.as_texts(TEXTS[:2], decoder=TEXTS[1:])
    lines = [
        line for line in th.logit_lens(model, x, ["w1", "w2"]) if line.layer == "decoder.block.1"
    ]
    for line, source, text in zip(lines, TEXTS, TEXTS[1:], strict=False):
        chances = model(ids_of(source), labels=ids_of(text)).logits[0, -1].softmax(0)
        assert line.probability == pytest.approx(chances[6 + line.row].item(), rel=1e-4)


def test_a_target_must_be_one_token(gpt2):
    with pytest.raises(th.ArgumentError, match="splits into ' E', 'iff', 'el'"):
        th.logit_lens(gpt2, "The", " Eiffel")
    scores = [
        th.layer_gradients(gpt2, "The", "lm_head", own)["lm_head"] for own in (" cat", " dog")
    ]
    both = th.layer_gradients(gpt2, "The", "lm_head", th.versus(" cat", " dog"))["lm_head"]
    same(both, scores[0] - scores[1])
    assert scores[0][0, 0].nonzero().item() == 3797


@pytest.mark.parametrize("name", ["gpt2", "smol"])
def test_direct_parts_equal_the_textbook_sums(name, request):
    model, text = request.getfixturevalue(name), "When Mary and John left, John gave it to"
    tokenizer = hf.AutoTokenizer.from_pretrained(model.name_or_path)
    ids, (mary, john) = (
        tokenizer(text, return_tensors="pt").input_ids,
        tokenizer(" Mary John").input_ids,
    )
    blocks, norm, out = {
        "gpt2": ("transformer.h", "transformer.ln_f", "attn.c_proj"),
        "smol": ("model.layers", "model.norm", "self_attn.o_proj"),
    }[name]
    lines = th.logit_attribution(model, [text, "Hello"], th.versus(" Mary", " John"))
    found = {(line.layer, line.head): line.contribution for line in lines if line.row == 0}
    scores = model(ids).logits[0, -1]
    assert sum(found.values()) == pytest.approx((scores[mary] - scores[john]).item(), abs=1e-3)

    def centred(vector):
        return vector - vector.mean() if name == "gpt2" else vector

    final = value_at(model, f"{blocks}.{len(model.get_submodule(blocks)) - 1}", ids)[0, -1]
    direction = (model.lm_head.weight[mary] - model.lm_head.weight[john]) * model.get_submodule(
        norm
    ).weight
    direction = direction / (centred(final).square().mean() + 1e-5).sqrt()
    mlp = centred(value_at(model, f"{blocks}.4.mlp", ids)[0, -1])
    assert found[f"{blocks}.4.mlp", None] == pytest.approx((mlp @ direction).item(), abs=1e-3)
    projection, mixed = model.get_submodule(f"{blocks}.4.{out}"), []
    with projection.register_forward_pre_hook(lambda m, given: mixed.append(given[0][0, -1])):
        model(ids)
    weight = projection.weight if name == "gpt2" else projection.weight.T
    head = centred(mixed[0][128:192] @ weight[128:192])
    address = f"{blocks}.4.{out.partition('.')[0]}:heads"
    assert found[address, 2] == pytest.approx((head @ direction).item(), abs=1e-3)


def test_without_biases_nothing_is_left_over():
    for name in ("llama", "cohere", "granite", "olmo2"):
        rests = [
            line for line in th.logit_attribution(causal(name), TEXTS, "w3") if line.part == "rest"
        ]
        assert max(abs(line.contribution) for line in rests) < 1e-5


def test_a_structure_that_does_not_add_up_is_named():
    for model, why in (
        (causal("gemma2"), "'tanh' after its last block"),
        (tiny("bert", "AutoModelForMaskedLM"), "'gelu'"),
        (causal("openai-gpt"), "more to the residual stream"),
    ):
        with pytest.raises(th.ModelError, match=why):
            th.logit_attribution(model, "w1 w2", "w3")


OTHERS = ["w11 w2", "w3 w14 w5 w6 w17", "w18 w9 w10"]


@pytest.mark.parametrize("name", ["gpt2", "llama", "opt"])
def test_a_sweep_by_token_equals_whole_passes(name):
    model = causal(name, initializer_range=0.3) if name != "opt" else causal(name)
    layers = [
        p.layer for p in th.transformer_parts(model) if p.part in ("attention", "block_output")
    ]
    found = th.patch_sweep(
        model, TEXTS, th.versus("w1", "w2"), layers, OTHERS, "token", batch_size=7
    )

    def score(path, token):
        total = 0
        for text, other in zip(TEXTS, OTHERS, strict=True):
            new = value_at(model, path, ids_of(other))

            def patch(value, new=new):
                value[..., token : token + 1, :] = new[..., token : token + 1, :]
                return value

            scores = changed(model, path, patch, ids_of(text))[0, -1]
            total += (scores[6] - scores[7]).item() / 3
        return total

    assert len(found) == 4 * 7
    for line in found:
        assert line["score"] == pytest.approx(score(line["layer"], line["token"]), abs=1e-4)
    whole = th.patch_sweep(model, TEXTS, "w1", layers[-1], OTHERS)
    assert whole[0]["recovered"] == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize("ablate", ["zero", "mean"])
def test_a_sweep_by_head_equals_the_ablations(ablate):
    model, layer = causal("llama", initializer_range=0.3), "model.layers.1:heads"
    heads = th.extract_activations(model, TEXTS, layer)[layer]
    means = heads.nanmean((0, 2), keepdim=True) * (ablate == "mean")
    for line in th.patch_sweep(model, TEXTS, "w1", layer, by="head", ablate=ablate, batch_size=2):
        with th.hook_patch(model, layer, means.expand(1, -1, 7, -1), line["head"]):
            scores = th.run_model(model, TEXTS).logits[range(3), [3, 6, 4], 6]
        assert (line["score"], line["recovered"]) == (
            pytest.approx(scores.mean().item(), abs=1e-4),
            None,
        )


def test_a_sweep_of_channels_and_its_gradient_estimate():
    model = nn.Sequential(nn.Conv2d(1, 3, 2), nn.ReLU(True), nn.Conv2d(3, 2, 2), nn.Flatten())
    x, source = torch.randn(2, 5, 1, 3, 3)
    for target in (1, lambda out: out[:, 1]):
        exact, estimate = (
            th.patch_sweep(model, x, target, ["0", "1"], source, "channel", method=method)
            for method in ("exact", "gradient")
        )
        for line in exact:
            new, place = value_at(model, line["layer"], source), torch.tensor([line["channel"]])
            scores = changed(
                model, line["layer"], lambda v, p=place, n=new: v.index_copy(1, p, n[:, p]), x
            )
            assert line["score"] == pytest.approx(scores[:, 1].mean().item(), abs=1e-5)
        assert [line["score"] for line in estimate[3:]] == pytest.approx(
            [line["score"] for line in exact[3:]], abs=1e-5
        )


def test_attribution_patching_by_token_is_gradient_times_difference():
    model, layer = causal("gpt2"), "transformer.h.0"
    slopes = th.layer_gradients(model, TEXTS, layer, "w1")[layer]
    old, new = (th.extract_activations(model, x, layer)[layer] for x in (TEXTS, OTHERS))
    found = th.patch_sweep(model, TEXTS, "w1", layer, OTHERS, "token", method="gradient")
    expected = found.score + (slopes * (new - old)).nansum((0, 2)) / 3
    same(torch.tensor([line["score"] for line in found]), expected)


def test_unequal_rows_are_named():
    with pytest.raises(th.InputError, match=r"row 1 \(7 and 4\), 2 \(5 and 4\)"):
        th.patch_sweep(causal("gpt2"), TEXTS, "w1", "transformer.h.0", "w1 w2")


def test_a_vector_for_each_word(minilm):
    tokens = th.extract_activations(minilm, SENTENCES, "encoder")
    words = th.extract_activations(minilm, SENTENCES, "encoder", "word_mean")
    table = th.token_table(words)
    for row, word in {(token.row, token.word) for token in table if token.word is not None}:
        own = [token.position for token in table if (token.row, token.word) == (row, word)]
        same(words["encoder"][row, word], tokens["encoder"][row, own].mean(0), **CLOSE)
    assert words["encoder"].shape[1] == 7 and words["encoder"][2, 1:].isnan().all()
    assert th.axes(words)["encoder"] == ("row", "word", "feature")


@pytest.mark.parametrize(("name", "blocks"), [("gpt2", "transformer.h"), ("smol", "model.layers")])
def test_the_lens_and_a_sweep_of_pretrained_models(name, blocks, request):
    model, texts = request.getfixturevalue(name), ["Rome is in", "Paris is in"]
    tokenizer = hf.AutoTokenizer.from_pretrained(model.name_or_path)
    texts = [f"The city {text}" for text in texts]
    ids, other = (tokenizer(text, return_tensors="pt").input_ids for text in texts)
    france, layer = tokenizer(" France").input_ids[0], f"{blocks}.4"
    norm = model.transformer.ln_f if name == "gpt2" else model.model.norm
    expected = model.lm_head(norm(value_at(model, layer, ids)))[0, -1].softmax(0)[france]
    found = th.logit_lens(model, texts[0], " France")[4].probability
    assert found == pytest.approx(expected.item(), rel=2e-3)
    new = value_at(model, layer, other)
    for line in th.patch_sweep(model, texts[0], " France", layer, texts[1], "token"):
        at = torch.tensor([line["token"]])
        scores = changed(model, layer, lambda v, at=at: v.index_copy(1, at, new[:, at]), ids)
        assert line["score"] == pytest.approx(scores[0, -1, france].item(), abs=2e-3)


def test_what_would_mislead_is_mentioned(distilbert):
    model, layer = causal("gpt2"), "transformer.h.0"
    with pytest.warns(th.TorchhooksWarning, match="Row 1 has line breaks"):
        th.surprisal(model, ["w1 w2", "w1\nw2"])
    with pytest.warns(th.TorchhooksWarning, match="nothing to recover"):
        found = th.patch_sweep(model, ["w1", "w2"], "w3", layer, ["w2", "w1"], "token")
    assert {line["recovered"] for line in found} == {None}
    with pytest.warns(th.TorchhooksWarning, match="has a mask"):
        th.logit_lens(distilbert, "A [MASK].")
    patch = th.hook_patch(model, layer, torch.randn(2, 1, 32), positions=0)
    with pytest.raises(th.ArgumentError, match="several passes"), patch:
        th.surprisal(model, ["w1 w2 w3", ""], context=1)
    with th.hook_edit(model, layer, lambda value: value):
        assert len(th.surprisal(model, "w1 w2 w3", context=1)) == 3


def test_the_length_limit_of_a_classifier_around_two_towers():
    model = tiny("t5gemma", "AutoModelForSequenceClassification")
    assert len(th.run_model(model, TEXTS).logits) == 3
