"""No job makes logits that nobody reads, and sparing them changes no result."""

import pytest
import torch
import transformers as hf
from torch import nn

import torchhooks as th
from toys import same

BLOCK, TOKENS = "transformer.h.0", 5000
IDS = torch.arange(36).view(3, 12) * 100
JOBS = {
    "sweep": lambda m: [line["score"] for line in th.patch_sweep(m, IDS, 5, BLOCK, ablate="mean")],
    "slopes": lambda m: th.attribution(m, IDS, 5, "gradient_x_input"),
    "integral": lambda m: th.attribution(m, IDS, 5, baseline=IDS.flip(1)),
    "gradients": lambda m: th.layer_gradients(m, IDS, BLOCK, 5)[BLOCK],
    "parts": lambda m: [line.contribution for line in th.logit_attribution(m, IDS, 5)],
    "attention": lambda m: torch.stack([*th.attention_maps(m, IDS).values()]),
    "lens": lambda m: [line.probability for line in th.logit_lens(m, IDS, positions=-1)],
    "extraction": lambda m: th.extract_activations(m, IDS, BLOCK)[BLOCK],
}


def language_model():
    torch.manual_seed(0)
    config = hf.GPT2Config(vocab_size=TOKENS, n_embd=16, n_layer=2, n_head=2, n_positions=32)
    return hf.GPT2LMHeadModel(config).eval()


@pytest.fixture
def logit_counts(monkeypatch):
    """The number of tokens that get logits for the whole vocabulary, in each pass and dry run."""
    counts, forward = [], nn.Linear.forward

    def counted(layer, x):
        if layer.out_features == TOKENS:
            counts.append(x.numel() // layer.in_features)
        return forward(layer, x)

    monkeypatch.setattr(nn.Linear, "forward", counted)
    return counts


@pytest.mark.parametrize("name", JOBS)
def test_the_head_gets_only_the_tokens_that_are_read(name, logit_counts, monkeypatch):
    found = JOBS[name](language_model())
    assert max(logit_counts) <= (3 * 32 if name == "integral" else 6)  # one for each copy of a row
    monkeypatch.setattr("torchhooks.run.passes.Passes.trims", lambda *_, **__: False)
    same(torch.as_tensor(found), torch.as_tensor(JOBS[name](language_model())))


def test_few_logits_are_made_whole_and_give_the_same(logit_counts, monkeypatch):
    trimmed = JOBS["slopes"](language_model())
    monkeypatch.setattr("torchhooks.run.passes._FEW_LOGITS", 1 << 22)
    same(JOBS["slopes"](language_model()), trimmed)
    assert logit_counts[-1] == IDS.numel()


def test_a_hook_on_the_head_still_gets_every_token():
    model = language_model()
    with th.hook_output(model.lm_head) as hook:
        JOBS["extraction"](model)
    same(hook.stored, model(IDS).logits)


def test_a_model_that_needs_its_whole_vocabulary_is_watched_whole():
    class Biased(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.head = nn.Embedding(TOKENS, 4), nn.Linear(4, TOKENS)

        def forward(self, input_ids):
            return self.head(self.embed(input_ids)) + torch.ones(TOKENS)

    found = th.extract_activations(Biased(), IDS, "head")
    assert th.axes(found)["head"] == ("row", "token", "feature")


def test_slopes_and_scores_from_one_pass_are_those_of_plain_torch():
    model = language_model()
    embedded = model.transformer.wte(IDS).detach().requires_grad_()
    scores, classes = model(inputs_embeds=embedded).logits[:, -1].max(1)
    expected = (torch.autograd.grad(scores.sum(), embedded)[0] * embedded).sum(2)
    for batch_size in (None, 2):
        found = th.attribution(model, IDS, method="gradient_x_input", batch_size=batch_size)
        same(found, expected)
        same(found.score, scores)
        assert found.target == classes.tolist()


@pytest.mark.parametrize(
    ("job", "advice"), [(th.attention_maps, "fewer rows"), (th.extract_activations, "`pool`")]
)
def test_too_many_texts_are_refused_before_they_are_tokenized(
    job, advice, narrow_gpt2, monkeypatch
):
    backend = type(hf.AutoTokenizer.from_pretrained("distilbert/distilgpt2"))
    sizes, tokenize = [], backend.__call__

    def counted(tokenizer, text, *args, **kwargs):
        sizes.append(1 if isinstance(text, str) else len(text))
        return tokenize(tokenizer, text, *args, **kwargs)

    monkeypatch.setattr(backend, "__call__", counted)
    with pytest.raises(th.SizeError, match=advice):
        job(narrow_gpt2, ["The cat sat on the mat."] * 5000, BLOCK, max_bytes=1e6)
    assert max(sizes) == 1


class Finished(nn.Module):
    def __init__(self, finish):
        super().__init__()
        self.embed, self.head = nn.Embedding(TOKENS, 4), nn.Linear(4, TOKENS)
        self.finish = finish

    def forward(self, input_ids):
        return self.finish(self.head(self.embed(input_ids)))


@pytest.mark.parametrize("rows", [1, 3])
def test_a_layer_after_the_head_gets_every_token(rows):
    model, ids = Finished(nn.LogSoftmax(-1)), IDS[:rows]
    same(th.extract_activations(model, ids, "finish")["finish"], model(ids))
    assert th.layer_gradients(model, ids, "finish", 5, positions=-1)["finish"].shape[1] == 12


def test_a_rule_for_some_of_the_vocabulary_is_seen_by_the_dry_run():
    model = Finished(lambda x: torch.cat([x[..., :4000], x[..., 4000:].cumsum(1)], -1))
    same(th.score_rows(model, IDS, 4500, positions=-1), model(IDS)[:, -1, 4500])


@pytest.mark.parametrize(
    ("scale", "first"),
    [
        (lambda ids: ids[:, :1], IDS[:1]),
        (lambda ids: ids, IDS[:1, :2]),
        (lambda ids: torch.arange(ids.shape[1])[None], IDS[:, :1]),
    ],
)
def test_a_small_first_call_does_not_hide_a_step_after_the_head(scale, first, monkeypatch):
    class Tempered(Finished):
        def forward(self, input_ids, attention_mask):
            return super().forward(input_ids) / (1 + scale(input_ids)[..., None] % 7)

    monkeypatch.setattr("torchhooks.run.passes.has_many_logits", lambda batch: True)
    model = Tempered(lambda x: x)
    for ids in (first, IDS):
        x = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        same(th.score_rows(model, x, 5, positions=-1), model(**x)[:, -1, 5])


def test_an_attribution_runs_no_more_rows_together_than_its_batch_size():
    config = hf.GPT2Config(vocab_size=TOKENS, n_embd=16, n_layer=1, n_head=2)
    model = hf.GPT2ForSequenceClassification(config).eval()  # which has no padding token
    found = th.attribution(model, IDS, 0, "gradient_x_input", batch_size=1)
    same(found[2:], th.attribution(model, IDS[2:], 0, "gradient_x_input"))


@pytest.mark.parametrize("is_global", [True, False])
def test_backward_and_global_hooks_get_every_token(is_global):
    model, shapes = language_model(), []

    def note(module, _, value):
        if module is model.lm_head:
            shapes.append((value if is_global else value[0]).shape)

    for_all = nn.modules.module.register_module_forward_hook
    with (for_all if is_global else model.lm_head.register_full_backward_hook)(note):
        JOBS["gradients"](model)
    assert shapes == [(*IDS.shape, TOKENS)]
