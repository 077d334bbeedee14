"""The edits and hooks under which the battery's analyses are run."""

from contextlib import contextmanager, nullcontext

import torch

import torchhooks as th
from toys import exact_dictionary, on_output


def rows_of(x, rows):
    return [x[row] for row in rows] if isinstance(x, list) else x[rows]


def centred(value):
    """It mixes the tokens of a row, and so would mix any padding in."""
    return value - value.mean(1, keepdim=True) if value.ndim > 1 else value


def width_of(subject):
    return 32 if subject.has_tokens else 4 if subject.x.ndim == 4 else 6


def per_row(subject, rows):
    width = width_of(subject)
    return torch.linspace(-1, 1, 3 * width).view(3, width).sin()[rows]


def patched(subject, model, rows):
    x = rows_of(subject.x, rows)
    other = [text.replace("w1", "w2") for text in x] if subject.has_tokens else -x
    return th.hook_patch(model, subject.layer, th.extract_activations(model, other, subject.layer))


def with_a_row_ablated(subject, model, rows):
    if 1 not in rows:
        return nullcontext()
    return th.hook_ablate(model, subject.layer, units=rows.index(1), dim="row", value=0.5)


@contextmanager
def with_features_ablated(subject, model, rows):
    dim = "feature" if subject.has_tokens else 1
    with (
        th.hook_dictionary(model, subject.layer, exact_dictionary(width_of(subject))),
        th.hook_ablate(model, f"{subject.layer}:features", [0, 2, 5], dim),
    ):
        yield


def plain_hook(subject, model, rows):
    layer = model.get_submodule(subject.layer)
    return layer.register_forward_hook(on_output(centred))


def plain_hook_in_place(subject, model, rows):
    def shift_the_last(output):
        output[:, -1] += 1

    return model.get_submodule(subject.layer).register_forward_hook(on_output(shift_the_last))


def event_hook(subject, model, rows):
    def centre_the_first(module, args):
        return centred(args[0]), *args[1:]

    return th.register_hook(
        model.get_submodule(subject.last), "forward_pre", centre_the_first, True
    )


# Each gets the rows of the subject's input that are about to be run.
CONDITIONS = {
    "nothing": lambda subject, model, rows: nullcontext(),
    "ablation": lambda subject, model, rows: th.hook_ablate(model, subject.layer, [0, 2], -1),
    "ablation of a row": with_a_row_ablated,
    "steering by row": lambda subject, model, rows: th.hook_steer(
        model, subject.layer, per_row(subject, rows), positions=-1 if subject.has_tokens else None
    ),
    "ablation of features": with_features_ablated,
    "patch": patched,
    "function": lambda subject, model, rows: th.hook_edit(model, subject.layer, centred),
    "plain hook": plain_hook,
    "plain hook in place": plain_hook_in_place,
    "event hook": event_hook,
}
