"""`score_rows`, and the targets that are probabilities or differences, in every analysis."""

import functools
import math

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from hypothesis import given
from hypothesis import strategies as st
from tokenizers.processors import TemplateProcessing
from torch import nn

import torchhooks as th
from tiny import VOCABULARY, WORDS, ids_of, tiny, tokenizer_folder
from toys import on_output, same

CLOSE = {"atol": 1e-4, "rtol": 1e-3, "equal_nan": True}
TEXTS = ["w1 w2", "w3 w4 w5 w6 w7", "w8 w9 w10"]
OTHERS = ["w11 w2", "w3 w14 w5 w6 w7", "w8 w9 w20"]
ANSWERS, RIVALS = ["w20 w21 w22", "w23 w24 w25", "w26"], ["w30 w31", "w32", "w33 w34 w35 w36"]
DIFFERENCE = th.versus(th.target_log_prob(ANSWERS), th.target_log_prob(RIVALS))
BLOCK = "model.layers.0"
phrases = st.lists(st.sampled_from(WORDS), min_size=1, max_size=5).map(" ".join)


@functools.cache
def language_model(name="llama"):
    head = {"bert": "MaskedLM", "bart": "Seq2SeqLM", "t5": "Seq2SeqLM"}.get(name, "CausalLM")
    spread = {"bart": {"init_std": 0.2}, "t5": {}}.get(name, {"initializer_range": 0.2})
    return tiny(name, f"AutoModelFor{head}", **spread)


def log_prob(model, text, answer, layer=None, change=None):
    """In plain torch, with any `change` to a layer's output."""
    prompt, tokens = ids_of(text), torch.tensor([[VOCABULARY[word] for word in answer.split()]])
    handle = layer and model.get_submodule(layer).register_forward_hook(on_output(change))
    if model.config.is_encoder_decoder:
        logits = model(prompt, labels=F.pad(tokens, (1, 0), value=1)).logits[0, 1:]
    else:
        logits = model(torch.cat([prompt, tokens[:, :-1]], 1)).logits[0, prompt.shape[1] - 1 :]
    if handle:
        handle.remove()
    return logits.log_softmax(1).gather(1, tokens.T).sum()


def difference(model, row, layer=None, change=None, texts=TEXTS):
    one, other = (log_prob(model, texts[row], a[row], layer, change) for a in (ANSWERS, RIVALS))
    return one - other


@given(
    st.sampled_from(["llama", "gpt2", "mamba", "bart", "t5"]),
    st.lists(st.tuples(phrases, phrases), min_size=1, max_size=4),
    st.integers(1, 4),
)
def test_an_answers_log_probability_equals_plain_torch(name, pairs, batch_size):
    model, (texts, answers) = language_model(name), map(list, zip(*pairs, strict=True))
    found = th.score_rows(model, texts, th.target_log_prob(answers), batch_size=batch_size)
    same(found, torch.stack([log_prob(model, *pair) for pair in pairs]).detach(), **CLOSE)


def test_answers_equal_minicons(gpt2):
    from minicons import scorer

    peer = scorer.IncrementalLMScorer(gpt2, "cpu", tokenizer=gpt2.name_or_path)
    prompts, answers = ["The keys to the cabinet", "I live in"], ["are here.", "San Francisco"]
    expected = peer.conditional_score(prompts, answers, reduction=lambda x: x.sum(0).item())
    found = th.score_rows(gpt2, prompts, th.target_log_prob([f" {a}" for a in answers]))
    same(found, expected, **CLOSE)
    for start in (True, False):
        expected = peer.sequence_score(prompts, lambda x: -x.sum(0).item(), bos_token=start)
        totals = th.surprisal(gpt2, prompts, "text", base=math.e, start_token=start)
        same(torch.tensor([line.surprisal for line in totals]), expected, **CLOSE)


@pytest.mark.filterwarnings("ignore:.*lets padding change")
@pytest.mark.parametrize("side", ["left", "right"])
def test_an_answer_follows_the_last_token_of_rows_that_the_user_padded(side):
    model = language_model()
    tokenizer = hf.AutoTokenizer.from_pretrained(model.name_or_path, padding_side=side)
    x = dict(tokenizer(TEXTS, padding=True, return_tensors="pt", return_token_type_ids=False))
    expected = torch.stack([difference(model, row) for row in range(3)])
    same(th.score_rows(model, x, DIFFERENCE), expected.detach(), **CLOSE)


def test_a_masked_model_scores_one_token_at_its_mask():
    model, texts = language_model("bert"), ["w1 [MASK] w2", "[MASK] w3 w4 w5"]
    logits = [model(ids_of(text)).logits[0, at] for text, at in zip(texts, (2, 1), strict=True)]
    expected = torch.stack(logits).log_softmax(1)[:, VOCABULARY["w9"]].detach()
    same(th.score_rows(model, texts, th.target_log_prob("w9")), expected, **CLOSE)
    with pytest.raises(th.ArgumentError, match="must be one token"):
        th.score_rows(model, texts, th.target_log_prob("w9 w10"))


def test_only_the_logits_that_are_read_are_made(monkeypatch):
    model, shapes = language_model(), []
    th.score_rows(model, TEXTS, DIFFERENCE)
    linear = F.linear

    def noting(x, weight, bias=None):
        shapes.extend([x.shape[:-1].numel()] * (weight is model.lm_head.weight))
        return linear(x, weight, bias)

    monkeypatch.setattr(F, "linear", noting)
    th.score_rows(model, TEXTS, DIFFERENCE)
    assert sum(shapes) == len(" ".join(ANSWERS + RIVALS).split())


def test_any_target_of_a_classifier():
    model, x = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 3)), torch.randn(5, 4)
    logits, classes = model(x).detach(), torch.tensor([0, 2, 1, 1, 0])
    log_probs = -F.cross_entropy(logits, classes, reduction="none")
    nested = th.versus(lambda output: output.sum(1), th.versus(th.target_log_prob(classes), 1))
    cases = [
        (None, logits.amax(1)),
        (th.versus(2, 0), logits[:, 2] - logits[:, 0]),
        (th.target_log_prob(classes), log_probs),
        (nested, logits.sum(1) - log_probs + logits[:, 1]),
        (th.target_kl(), torch.zeros(5)),
    ]
    for target, expected in cases:
        same(th.score_rows(model, x, target, batch_size=2), expected, **CLOSE)
    named = th.score_rows(model, x, row_names=list("abcde"))
    assert (named.row_names, named.target) == (list("abcde"), logits.argmax(1).tolist())
    assert th.attribution(model, x, th.versus(1, 0)).label == ["position 1 versus position 0"] * 5
    with pytest.warns(th.TorchhooksWarning, match="taken for probabilities"):
        found = th.score_rows(nn.Sequential(model, nn.Softmax(1)), x, th.target_log_prob(classes))
    same(found, log_probs, **CLOSE)
    with pytest.raises(th.ModelError, match="no distribution"):
        th.score_rows(nn.Linear(4, 1), x, th.target_log_prob(0))


def at_the_prompts_end(row, fn):
    place = len(TEXTS[row].split()) + 1

    def change(value):
        value = value.clone()
        value[:, place] = fn(value[:, place])
        return value

    return change


def test_edits_count_positions_in_the_row_and_patch_it_alone():
    model, vector = language_model(), torch.linspace(-1, 1, 32)
    with th.hook_steer(model, BLOCK, vector, positions=-1):
        found = th.score_rows(model, TEXTS, DIFFERENCE)
    changes = (at_the_prompts_end(row, lambda state: state + vector) for row in range(3))
    expected = [difference(model, row, BLOCK, change) for row, change in enumerate(changes)]
    same(found, torch.stack(expected).detach(), **CLOSE)

    states = th.extract_activations(model, OTHERS, BLOCK)
    with th.hook_patch(model, BLOCK, states):
        found = th.score_rows(model, TEXTS, DIFFERENCE)
    for row, text in enumerate(TEXTS):
        patch = states[BLOCK][row : row + 1, : len(text.split()) + 2]
        change = functools.partial(
            lambda p, value: torch.cat([p, value[:, p.shape[1] :]], 1), patch
        )
        same(found[row], difference(model, row, BLOCK, change).detach(), **CLOSE)


def test_a_mean_ablation_takes_its_mean_over_the_rows_own_tokens():
    model = language_model()
    mean = th.extract_activations(model, TEXTS, f"{BLOCK}.mlp")[f"{BLOCK}.mlp"].nanmean((0, 1))
    for target in (DIFFERENCE, th.target_log_prob("w20 w21")):
        with th.hook_ablate(model, f"{BLOCK}.mlp", dim="feature", value=mean):
            expected = th.score_rows(model, TEXTS, target)
        with th.hook_ablate(model, f"{BLOCK}.mlp", dim="feature", value="mean"):
            same(th.score_rows(model, TEXTS, target), expected, **CLOSE)


@pytest.mark.parametrize("answers", [ANSWERS, ["w20 w21 w22"] * 3])
@pytest.mark.parametrize(
    ("name", "layer"),
    [("llama", BLOCK), ("opt", "model.decoder.layers.0.fc1"), ("t5", "encoder.final_layer_norm")],
)
def test_gradients_are_those_at_the_rows_own_tokens(name, layer, answers):
    model, kept = language_model(name), []
    target = th.versus(th.target_log_prob(answers), th.target_log_prob("w30 w31"))
    found = th.layer_gradients(model, TEXTS, layer, target)[layer]
    assert found.shape[:2] == (3, 7)
    for row, text in enumerate(TEXTS):
        count, sides = len(text.split()) + 2, []
        for answer in (answers[row], "w30 w31"):
            score = log_prob(model, text, answer, layer, lambda value: kept.append(value) or value)
            sides.append(torch.autograd.grad(score, kept[-1])[0].flatten(0, -2)[:count])
        same(found[row, :count], sides[0] - sides[1], **CLOSE)
        assert not found[row, count:].nan_to_num().any()


def test_a_sweep_has_cells_for_the_rows_own_tokens():
    model = language_model()
    by_token = th.patch_sweep(model, TEXTS, DIFFERENCE, BLOCK, by="token", ablate="zero")
    assert len(by_token) == 7
    for cell in by_token[:4]:
        with th.hook_ablate(model, BLOCK, positions=cell["token"]):
            same(th.score_rows(model, TEXTS, DIFFERENCE).mean(), cell["score"], **CLOSE)
    whole = th.patch_sweep(model, TEXTS, DIFFERENCE, BLOCK, OTHERS)
    expected = torch.stack([difference(model, row, texts=OTHERS) for row in range(3)]).mean()
    same(torch.tensor([whole.source_score, whole[0]["score"]]), [expected.item()] * 2, **CLOSE)
    rough = th.patch_sweep(model, TEXTS, DIFFERENCE, BLOCK, None, "token", "zero", None, "gradient")
    terms = th.layer_gradients(model, TEXTS, BLOCK, DIFFERENCE)[BLOCK]
    terms = (terms * th.extract_activations(model, TEXTS, BLOCK)[BLOCK]).nansum((0, 2))
    same(torch.tensor([cell["score"] for cell in rough]), rough.score - terms / 3, **CLOSE)


@pytest.mark.parametrize("name", ["llama", "bart"])
def test_an_attribution_varies_the_row_and_not_its_answer(name):
    model = language_model(name)
    occluded = th.attribution(model, TEXTS, DIFFERENCE, "occlusion")
    assert occluded.shape == (3, 7)
    assert occluded.label[2] == "log p(w26) versus log p(w33 w34 w35 w36)"
    without_first = [text.replace(text.split()[0], "[PAD]", 1) for text in TEXTS]
    lost = [difference(model, n) - difference(model, n, texts=without_first) for n in range(3)]
    same(occluded[:, 1], torch.stack(lost).detach(), **CLOSE)
    blank = [" ".join("w0" for _ in text.split()) for text in TEXTS]
    found = th.attribution(model, TEXTS, DIFFERENCE, baseline="w0", steps=128)
    change = [difference(model, n) - difference(model, n, texts=blank) for n in range(3)]
    same(found.nansum(1), torch.stack(change).detach(), atol=0.02, rtol=0.01)


def divergence(model, text, other=None, change=None):
    reference = model(ids_of(text)).logits[0, -1].detach().log_softmax(0)
    handle = model.get_submodule(BLOCK).register_forward_hook(on_output(change or (lambda v: v)))
    logits = model(ids_of(other or text)).logits[0, -1]
    handle.remove()
    return F.kl_div(logits.log_softmax(0), reference, log_target=True, reduction="sum")


def test_the_divergence_is_from_the_unedited_output_on_x():
    model, vector, kept = language_model(), torch.linspace(-1, 1, 32), []
    with th.hook_steer(model, BLOCK, vector):
        scores = th.score_rows(model, TEXTS, th.target_kl())
        gradients = th.layer_gradients(model, TEXTS, BLOCK, th.target_kl())[BLOCK]
    for row, text in enumerate(TEXTS):
        expected = divergence(model, text, change=lambda v: kept.append(v + vector) or kept[-1])
        same(scores[row], expected.detach(), **CLOSE)
        slopes = torch.autograd.grad(expected, kept[-1])[0][0]
        same(gradients[row, : len(slopes)], slopes, **CLOSE)

    sweep = th.patch_sweep(model, TEXTS, th.target_kl(), BLOCK, OTHERS)
    moved = torch.stack([divergence(model, *pair) for pair in zip(TEXTS, OTHERS, strict=True)])
    found = torch.tensor([sweep.score, sweep.source_score, sweep[0]["recovered"]])
    same(found, [0, moved.mean().item(), 1], **CLOSE)
    occluded = th.attribution(model, TEXTS, th.target_kl(), "occlusion")
    same(occluded[0, 1], -divergence(model, "w1 w2", "[PAD] w2").detach(), **CLOSE)


def test_the_divergence_has_no_gradient_at_the_unedited_model():
    model, target = language_model(), th.versus(th.target_kl(), 3)
    calls = [
        lambda: th.layer_gradients(model, TEXTS, BLOCK, target),
        lambda: th.attribution(model, TEXTS, target, "gradient_x_input"),
        lambda: th.attribution(model, TEXTS, target, "smoothgrad", noise=0),
        lambda: th.patch_sweep(model, TEXTS, target, BLOCK, OTHERS, method="gradient"),
        lambda: th.grad_cam(nn.Conv2d(1, 2, 3), torch.ones(1, 1, 3, 3), target=th.target_kl()),
    ]
    for call in calls:
        with pytest.raises(th.ArgumentError, match="its gradient there is zero"):
            call()


def test_what_cannot_be_scored_is_refused():
    model, answer = language_model(), th.target_log_prob("w1 w2 w3")
    short = tiny("gpt2", "AutoModelForCausalLM", n_positions=8)
    refusals = {
        "no `positions`": lambda: th.score_rows(model, TEXTS, answer, positions=1),
        "2 answers for 3 rows": lambda: th.score_rows(model, TEXTS, th.target_log_prob(RIVALS[:2])),
        "that the model knows": lambda: th.score_rows(model, TEXTS, th.target_log_prob("w1 cat")),
        "row 1 has more than the model's 8": lambda: th.score_rows(short, TEXTS, answer),
        "predicts no tokens": lambda: th.score_rows(tiny("llama"), TEXTS, answer),
        "Only logits add up": lambda: th.logit_attribution(model, TEXTS, th.target_log_prob("w1")),
        "must be tokens": lambda: th.logit_lens(model, TEXTS, th.target_kl()),
    }
    for message, call in refusals.items():
        with pytest.raises(th.TorchhooksError, match=message):
            call()


@pytest.mark.parametrize("name", ["bart", "t5"])
def test_an_encoder_decoders_surprisal_is_that_of_its_decoders_text(name):
    model, texts = language_model(name), th.as_texts(TEXTS, decoder=[*ANSWERS[:2], ""])
    totals = th.surprisal(model, texts, "text", base=math.e)
    expected = [-log_prob(model, *pair).item() for pair in zip(TEXTS[:2], ANSWERS, strict=False)]
    same(torch.tensor([line.surprisal for line in totals[:2]]), expected, **CLOSE)
    assert (totals[2].surprisal, totals.scoring) == (None, "decoder")
    assert [line.text for line in th.surprisal(model, texts)] == " ".join(ANSWERS[:2]).split()
    with pytest.raises(th.ModelError, match="decoder's text"):
        th.surprisal(model, TEXTS)


def test_words_are_scored_beside_a_sound(brief_whisper):
    samples, words = torch.sin(torch.arange(16_000) / 6), th.as_words(["Hello", "unkind", "world"])
    sounds = th.as_sounds([samples], rate=16_000)
    lines = th.surprisal(brief_whisper, [sounds, words], base=math.e)
    tokenizer = hf.AutoTokenizer.from_pretrained(brief_whisper.name_or_path)
    ids = torch.tensor([tokenizer.encode("Hello unkind world")])
    features = th.model_input(brief_whisper, sounds)["input_features"]
    logits = brief_whisper(features, decoder_input_ids=ids[:, :-1]).logits[0].detach()
    expected = F.cross_entropy(logits, ids[0, 1:], reduction="none")[-5:-1]
    by_word = torch.stack([expected[0], expected[1:3].sum(), expected[3]])
    same(torch.tensor([line.surprisal for line in lines]), by_word, **CLOSE)
    answer = th.target_log_prob("Hello unkind world")
    same(th.score_rows(brief_whisper, sounds, answer), -expected.sum()[None], **CLOSE)


@pytest.mark.parametrize(("name", "frame"), [("mbart", "$A [SEP] w39"), ("bart", "$A")])
def test_an_answer_continues_a_decoders_text_whatever_ends_that(name, frame, tmp_path):
    tokenizer = hf.AutoTokenizer.from_pretrained(tokenizer_folder().name)
    ends = [(token, VOCABULARY[token]) for token in frame.split()[1:]]
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(frame, special_tokens=ends)
    for part in (tokenizer, tiny(name, "AutoModelForSeq2SeqLM", init_std=0.2)):
        part.save_pretrained(tmp_path)
    model, ids = th.load_model(tmp_path), torch.tensor([tokenizer.encode("w1 w2")])
    labels = torch.tensor([tokenizer.encode("w3 w4 w5")])
    log_probs = -F.cross_entropy(model(ids, labels=labels).logits[0], labels[0], reduction="none")
    for x, answer in (("w1 w2", "w3 w4 w5"), (th.as_texts("w1 w2", decoder="w3"), "w4 w5")):
        expected = log_probs[3 - len(answer.split()) : 3].sum()[None].detach()
        same(th.score_rows(model, x, th.target_log_prob(answer)), expected, **CLOSE)


@pytest.mark.parametrize("target", [th.target_kl(), th.target_log_prob("w20 w21")])
def test_a_decoder_has_its_prompt_in_every_pass_of_a_sweep(target):
    model, layer = language_model("bart"), "model.decoder.layers.0.fc2"
    bare, prompted = (
        th.patch_sweep(model, x, target, layer, ablate="mean")[0]["score"]
        for x in (TEXTS, th.as_texts(TEXTS, decoder=""))
    )
    assert bare == pytest.approx(prompted, abs=1e-5) and bare
