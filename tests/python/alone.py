"""Compares a text model in a padded batch with plain torch on one text at a time."""

import collections
import warnings

import torch
from torch.utils._pytree import tree_leaves

import torchhooks as th
from tiny import IS_TRANSFORMERS_4, ids_of

TEXTS = ["w1 w2", "w3 w4 w5 w6 w7 w8 w9 w10", "w11 w12 w13 w14", "w15 w16 w17 w18 w19 w20 w21 w22"]
_BLOCK = 64  # models that fill a text up do so to a multiple of this


def first(value):
    return next((leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)), None)


def plain_call(model, text):
    """As a user would: with a start token only if the model cannot do without."""
    ids = ids_of(text)
    given = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    if IS_TRANSFORMERS_4 and model.config.model_type == "fnet":
        del given["attention_mask"]
    try:
        return model(**given)
    except (ValueError, TypeError, AttributeError, AssertionError):
        if not model.config.is_encoder_decoder:
            raise
    start = torch.full((1, 1), getattr(model.config, "decoder_start_token_id", None) or 0)
    return model(**given, decoder_input_ids=start)


def plain_values(model, text):
    """The first tensor of each call of each module, under our names for them."""
    calls = collections.defaultdict(list)

    def keep(name, output):
        calls[name].append(None if first(output) is None else first(output).clone())

    handles = [model.register_forward_pre_hook(lambda *_: calls.clear())]
    for name, module in model.named_modules():
        handles.append(
            module.register_forward_hook(lambda m, i, o, n=name: keep(n or "(model)", o))
        )
    with torch.no_grad():
        plain_call(model, text)
    for handle in handles:
        handle.remove()
    return {
        name if len(values) == 1 else f"{name}#{number}": value
        for name, values in calls.items()
        for number, value in enumerate(values, 1)
    }


def differs(found, expected, tokens):
    """`found` is one row with NaN for padding. A model may have filled `expected` up itself."""
    for axis in range(found.ndim):
        present = ~found.isnan().movedim(axis, 0).reshape(found.shape[axis], -1).all(1)
        found = found.index_select(axis, present.nonzero()[:, 0])
    found, expected = found.squeeze(), expected.squeeze()
    if found.numel() != expected.numel():
        sizes = list(zip(found.shape, expected.shape, strict=False))
        filled_up = (tokens and tokens <= a < b and b % _BLOCK == 0 for a, b in sizes if a != b)
        if found.ndim != expected.ndim or not all(filled_up):
            return True
        expected = expected[tuple(slice(size) for size in found.shape)]
    found, expected = (t.double().flatten().clamp(-1e6, 1e6) for t in (found, expected))
    return not torch.dist(found, expected) <= 1e-4 * expected.norm() + 1e-7


def wrong_rows(found, alone, name):
    counts = [ids_of(text).shape[1] for text in TEXTS]
    rows = zip(found, alone, counts, strict=True)
    return any(differs(row, own[name], count) for row, own, count in rows)


def layers_with_rows(model, alone):
    """Those that give a tensor for every text, and whose rows we say that we know."""
    usable = [name for name in alone[0] if all(own.get(name) is not None for own in alone)]
    kept = list(usable)
    while True:
        try:
            th.extract_activations(model, TEXTS[1::2], kept)
            return kept, len(usable) - len(kept)
        except th.CaptureError as error:
            others = [name for name in kept if name.partition("#")[0] != error.layer]
            if others == kept:
                raise
            kept = others


def check(model):
    """What is wrong, and how many of the model's calls were compared and were refused."""
    alone = [plain_values(model, text) for text in TEXTS]
    wrong = []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", th.TorchhooksWarning)
        output = first(th.run_model(model, TEXTS))
        for row, own in zip(output, alone, strict=True):
            expected = own["(model)"][0]
            if differs(row[tuple(map(slice, expected.shape))], expected, None):
                wrong.append("run_model")
        pooled = th.extract_activations(model, TEXTS, "(model)", "token_mean")["(model)"]
        for row, own in zip(pooled, alone, strict=True):
            expected = own["(model)"][0]
            if differs(row, expected.reshape(-1, expected.shape[-1]).mean(0), None):
                wrong.append("token_mean")

        # Each layer with a recorder of its own, so that no other decides how the rows are batched.
        layers, refused = layers_with_rows(model, alone)
        for name in layers:
            with th.Recorder(model, name) as recorder:
                th.run_model(model, TEXTS)
            if wrong_rows(next(iter(recorder.data.values())), alone, name):
                wrong.append(name)
    return list(dict.fromkeys(wrong)), len(layers), refused
