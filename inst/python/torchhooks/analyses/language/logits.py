"""A language model's logits at some tokens, in slices, as it gives them or through the lens.

The lens is a pass with an earlier block's value put in after the last block, which is why any final
norm, scaling or capping applies.
"""

from collections.abc import Iterator
from itertools import takewhile

from torch import Tensor

from ...hooks.lifetime import unobserved
from ...modules.heads import vocabulary_heads
from ...modules.models import type_name
from ...run.changes import Changes
from ...run.passes import Passes, Places, has_many_logits
from ...utils.errors import ModelError, ShapeError, shape_text
from ...utils.tensors import widened
from ...values.selection import select_layers

_MOST_NUMBERS = 1 << 25  # of logits in one slice


def vocabulary_size(passes: Passes) -> int:
    if passes.class_count is None:
        raise ModelError(
            f"{type_name(passes.batch.model)} gives no score for each token of a vocabulary. Load "
            "a model that has its language-model head."
        )
    return passes.class_count


def logits_at(
    passes: Passes, places: Places, layers: list[str] | None = None
) -> Iterator[tuple[str | None, slice, Tensor]]:
    """Yield a layer, a slice of `places`, and the logits there as [place, token].

    Each of `layers` is read through the logit lens. Without any, the logits are the model's own,
    and the layer is None.
    """
    if not layers and vocabulary_heads(passes.batch.model) and not has_many_logits(passes.batch):
        yield None, slice(0, len(places[0])), widened(passes.run(places)[0])
        return
    step = max(_MOST_NUMBERS // vocabulary_size(passes), 1)
    slices = [slice(start, start + step) for start in range(0, len(places[0]), step)]
    sliced_places = [(places[0][part], places[1][part]) for part in slices]
    if not layers and (len(slices) == 1 or not passes.stack.blocks):
        yield None, slice(0, len(places[0])), widened(passes.run(places)[0])
        return
    if not passes.stack.blocks:
        raise ModelError(f"No list of blocks was found in {type_name(passes.batch.model)}.")
    model, last = passes.batch.model, passes.stack.blocks[-1]
    end = select_layers(model, last)
    with Changes(select_layers(model, [*(layers or ()), last]), keep=True) as states:
        logits = passes.run(([0], [0]) if layers else sliced_places[0], keep=True, changes=states)
    calls = list(takewhile(lambda call: call.layer != last, states.calls))
    calls.append(states.calls[len(calls)])
    kept = {call.layer: states.values[call.key].tensor for call in calls}
    wanted: list[str | None] = [*layers] if layers else [None]
    for layer in wanted:
        state = kept.get(layer or last)
        if state is None or state.shape != kept[last].shape:
            raise ShapeError(
                "The lens needs a value of the residual stream's shape, "
                f"{shape_text(kept[last].shape)}, from before the last block ends. '{layer}' gives "
                "none.",
                layer,
            )
        for part, part_places in zip(slices, sliced_places, strict=True):
            if layer is not None or part.start:
                replace = dict.fromkeys(end, lambda _, state=state: state.clone())
                with Changes(end, replace=replace) as changes, unobserved(model):
                    logits = passes.run(
                        part_places, skip=passes.pieces_before(calls[-1].key), changes=changes
                    )
            yield layer, part, widened(logits[0])
