"""Compares our attention patterns in a padded batch with a library's own eager weights."""

import copy

import torch

import torchhooks as th
from alone import TEXTS
from tiny import ids_of

_KINDS = ("attentions", "encoder_attentions", "decoder_attentions", "cross_attentions")


def eager(model):
    other = copy.deepcopy(model)
    other.set_attn_implementation("eager")
    for module in other.modules():
        if hasattr(module, "config") and hasattr(module.config, "_attn_implementation"):
            module.config._attn_implementation = "eager"
    return other


def own_weights(model, **inputs):
    """Of one row, in the order in which they are computed."""
    with torch.no_grad():
        output = model(**inputs, output_attentions=True)
    plain, encoder, decoder, cross = (list(output.get(kind) or ()) for kind in _KINDS)
    interleaved = [w for pair in zip(decoder, cross, strict=False) for w in pair] or decoder
    rows = [w[0] for w in (*plain, *encoder, *interleaved) if w is not None]
    return [w.softmax(-1) if w.min() < 0 else w for w in rows]  # a few give their scores


def real(row):
    present = ~row[0].isnan()
    return row[:, present.any(1)][:, :, present.any(0)]


def close(found, expected):
    """A model may have filled its own weights up to a block, or left out its own prompt."""
    found = found[:, 32:, 32:] if found.shape[-1] == expected.shape[-1] + 32 else found
    if expected.ndim != 3 or any(a > b for a, b in zip(found.shape, expected.shape, strict=True)):
        return False
    if found.shape != expected.shape and any(size % 64 for size in expected.shape[1:]):
        return False
    return torch.allclose(found, expected[tuple(map(slice, found.shape))].float(), atol=2e-5)


def text_inputs(model, text):
    ids = ids_of(text)
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    return inputs | {k: v for k, v in th.model_input(model, text).items() if "decoder" in k}


def verdict(model):
    """ "right", "wrong" or "refused"; None if the library offers no weights."""
    try:
        reference = eager(model)
        alone = [own_weights(reference, **text_inputs(model, text)) for text in TEXTS]
    except (ValueError, TypeError, AttributeError, RuntimeError, KeyError):
        return None
    if not alone[0]:
        return None
    try:
        found = th.attention_maps(model, TEXTS)
        with th.Recorder(model, list(found)) as recorder:  # which makes it one padded batch
            th.run_model(model, TEXTS)
        results = list(found.values()), list(recorder.data.values())
    except th.CaptureError:
        return "refused"
    is_complete = len(found) >= len(alone[0])
    for maps in results:
        for row, expected in enumerate(alone):
            ours = [real(values[row]) for values in maps]
            matches = [[close(own, weights) for own in ours] for weights in expected]
            # The library may leave some out, such as a pooler's. If we do, it is a refusal.
            if not all(map(any, matches if is_complete else zip(*matches, strict=True))):
                return "wrong"
    return "right" if is_complete else "refused"
