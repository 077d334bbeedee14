"""A row's result is that of the row alone, under its name, in every feature."""

import tempfile
from functools import cache

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import torchhooks as th
from alone import check
from tiny import IS_TRANSFORMERS_4, WORDS, ids_of, tiny
from toys import on_output, same

CLASSIFIER = "AutoModelForSequenceClassification"
CLOSE = {"atol": 1e-5, "rtol": 1e-3}

# An early and a late layer, and how plain torch's value of one text becomes [token, feature].
MODELS = {
    "bert": ("bert.encoder.layer.0", "bert.encoder.layer.1.output", lambda t: t[0]),
    "opt": ("model.decoder.layers.0.fc1", "model.decoder.layers.1.fc2", lambda t: t),
    "xlnet": ("transformer.layer.0.ff", "transformer.layer.1.ff", lambda t: t[:, 0]),
    "convbert": ("convbert.encoder.layer.0", "convbert.encoder.layer.1", lambda t: t[0]),
    "bart": ("model.encoder.layers.0.fc1", "model.decoder.layers.1.fc2", lambda t: t[0]),
}


@cache
def classifier(name):
    return tiny(name, CLASSIFIER)


def plain(name, text, change=None):
    """Logits, both layers' values, the early one's gradient, and that of the last parameter."""
    model, (early, late, as_tokens), kept = classifier(name), MODELS[name], []

    def keep(output):
        if change is not None and not kept:
            output = output.clone()
            change(as_tokens(output))
        kept.append(output)
        return output

    handles = [
        model.get_submodule(layer).register_forward_hook(on_output(keep)) for layer in (early, late)
    ]
    logits = model(input_ids=ids_of(text)).logits
    for handle in handles:
        handle.remove()
    gradient = torch.autograd.grad(logits[0, 1], kept[0], retain_graph=True)[0]
    loss = F.cross_entropy(logits, torch.tensor([1]))
    by_weight = torch.autograd.grad(loss, list(model.parameters())[-1])[0]
    return logits[0].detach(), *(as_tokens(t).detach() for t in (*kept, gradient)), by_weight


def same_rows(found, expected, padding=None):
    for row, own in zip(found, expected, strict=True):
        same(row[: len(own)], own, **CLOSE)
        assert padding is None or row[len(own) :].isnan().all()


@settings(max_examples=20)
@given(
    st.sampled_from(list(MODELS)),
    st.lists(st.lists(st.sampled_from(WORDS), min_size=1, max_size=9), min_size=1, max_size=9),
    st.integers(1, 10),
)
def test_every_feature_gives_each_row_as_if_alone(name, words, batch_size):
    model, (early, late, _), texts = classifier(name), MODELS[name], list(map(" ".join, words))
    names = [f"row {number}" for number in range(len(texts))]
    given = {"batch_size": batch_size, "row_names": names}
    logits, first, second, gradients, by_weight = zip(*(plain(name, t) for t in texts), strict=True)
    labelled = []

    with th.Recorder(model, late) as recorder:
        labelled.append(output := th.run_model(model, texts, **given))
    same(output.logits, torch.stack(logits), **CLOSE)
    same_rows(recorder.data[late], second, torch.nan)
    labelled.append(recorder.data)

    labelled.append(found := th.extract_activations(model, texts, [early, late], **given))
    same_rows(found[early], first, torch.nan)
    assert th.axes(found)[early] == ("row", "token", "feature")

    with th.Recorder(model, late, pool="last_token") as recorder:
        labelled.append(
            pooled := th.extract_activations(model, texts, early, "token_mean", **given)
        )
    same(pooled[early], torch.stack([tokens.mean(0) for tokens in first]), **CLOSE)
    same(recorder.data[late], torch.stack([tokens[-1] for tokens in second]), **CLOSE)

    with tempfile.TemporaryDirectory() as folder, th.Recorder(model, early) as recorder:
        th.extract_activations(model, texts, late, path=folder, **given)
        labelled.append(stored := th.read_activations(folder))
    same_rows(stored[late], second, torch.nan)
    same_rows(recorder.data[early], first, torch.nan)

    with th.Recorder(model, early, "grad_output") as recorder:
        labelled.append(slopes := th.layer_gradients(model, texts, early, 1, **given))
    same_rows(slopes[early], gradients)
    same_rows(recorder.data[early], gradients, torch.nan)

    last = list(dict(model.named_parameters()))[-1]
    each = th.per_sample_grads(model, texts, [1] * len(texts), "cross_entropy", last, **given)
    same(each[last], torch.stack(by_weight), **CLOSE)
    labelled.append(each)

    history = th.run_batches(th.Runner(model, "cross_entropy"), texts, [1] * len(texts), batch_size)
    batches = torch.stack(logits).split(batch_size)
    losses = [-batch.log_softmax(1)[:, 1].mean().item() for batch in batches]
    assert [row["loss"] for row in history] == pytest.approx(losses, abs=1e-5)

    with th.hook_ablate(model, early, [0, 3], "feature", value=5, positions=-2):
        ablated = th.extract_activations(model, texts, late, **given)
    changed = [plain(name, text, lambda t: t[-2].__setitem__([0, 3], 5))[2] for text in texts]
    same_rows(ablated[late], changed, torch.nan)

    found[early] = found[early] * 3
    with th.hook_patch(model, early, found):
        patched = th.extract_activations(model, texts, late, **given)
    same_rows(patched[late], [plain(name, t, lambda v: v.mul_(3))[2] for t in texts], torch.nan)

    for result in labelled:
        assert result.row_names == names
        table = [(token.name, token.token) for token in th.token_table(result) if token.position]
        assert table == [
            (n, w) for n, own in zip(names, words, strict=True) for w in [*own, "[SEP]"]
        ]


@pytest.mark.parametrize(
    ("name", "head"),
    [
        *((name, "AutoModel") for name in ("fnet", "mobilebert", "longformer", "bart", "mixtral")),
        *((name, CLASSIFIER) for name in ("xlnet", "t5", "funnel")),
    ],
)
def test_a_sample_of_the_sweep(name, head):
    wrong, compared, refused = check(tiny(name, head))
    assert wrong == []
    # In transformers 4 each expert's layers are modules, which have only some of the tokens.
    has_expert_modules = name == "mixtral" and IS_TRANSFORMERS_4
    assert compared > (20 if has_expert_modules else 10 * refused)
