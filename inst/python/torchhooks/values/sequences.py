"""Reading a call's arguments for their runs of tokens. Nothing else looks for masks."""

import re
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..utils.nested import Path, tensor_paths

_NAMED_BY_PREFIX = re.compile(r"(.*?)(attention_mask|input_ids|inputs_embeds)")
_PER_TOKEN = re.compile(r"\w+_ids|inputs_embeds|\w*attention_mask|labels")
# torch's masks, which are true for padding, and the argument that each is for.
_PADDING_MASKS = {
    "src_key_padding_mask": "src",
    "tgt_key_padding_mask": "tgt",
    "key_padding_mask": "query",
}
_ENDINGS = ("attention_mask", "input_ids", "inputs_embeds", "key_padding_mask")
_OTHER_MASK = re.compile(r"(.*pad.*_|token_|input_)?masks?")


class Sequence(NamedTuple):
    """One run of tokens per row: a text, or what a decoder is given."""

    real: Tensor  # [row, token], true for a token; with a cache, the earlier ones too
    length: int  # of this pass's own columns, which are the last
    carriers: tuple[Path, ...]  # the arguments that have these tokens
    ids: Path | None
    stated: bool  # by a mask, rather than taken to have no padding
    spectrogram: Path | None = None  # an argument [row, band, frame] that has them as its frames

    @property
    def current(self) -> Tensor:
        return self.real[:, self.real.shape[1] - self.length :]

    @property
    def is_padded(self) -> bool:
        return self.stated and not bool(self.real.all())


def _is_matrix(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim == 2 and not value.is_nested


def _real_tokens(mask: Tensor) -> Tensor:
    """A mask marks tokens by 1. One that is added to scores marks padding by a negative number."""
    if not mask.is_floating_point():
        return mask != 0
    return torch.where((mask < 0).any() | ~mask.any(), mask >= 0, mask != 0)


def _by_prefix(group: dict[Any, Tensor], prefix: str, others: set[str]) -> Sequence | None:
    mask = group.get(f"{prefix}attention_mask")
    mask = mask if _is_matrix(mask) else None
    stand_ins = {"": [next(iter(group))], "encoder_": ["encoder_hidden_states"]}.get(prefix, [])
    mains = (f"{prefix}input_ids", f"{prefix}inputs_embeds")
    main = next((name for name in mains if name in group and group[name].ndim > 1), None)
    if main is not None and (mask is not None or group[main].ndim == 2 + (main == mains[1])):
        shape = group[main].shape[:2]
    elif mask is not None and stand_ins:
        main, shape = stand_ins[0], mask.shape
    else:
        return None
    if mask is None:
        real = torch.ones(shape, dtype=torch.bool, device=group[main].device)
    else:
        real = _real_tokens(mask)

    def carries(name: Any) -> bool:
        own = str(name).startswith(prefix) and not str(name).startswith(tuple(others))
        named = name == main or (own and bool(_PER_TOKEN.fullmatch(str(name))))
        return named and group[name].shape[:2] in (shape, real.shape)

    carriers = tuple((name,) for name in group if carries(name))
    ids = (main,) if main == mains[0] else None
    given = group[main].shape if main in group else ()
    last = main == "input_features" and len(given) == 3 and given[1] != given[2] == shape[1]
    length, stated = min(shape[1], real.shape[1]), mask is not None
    return Sequence(real, length, carriers, ids, stated, (main,) if last else None)


def _in_group(group: dict[Any, Tensor]) -> dict[str, Sequence]:
    found: dict[str, Sequence | None] = {}
    for name, data in _PADDING_MASKS.items():
        if _is_matrix(mask := group.get(name)) and group.get("query") is group.get("key"):
            assert mask is not None
            carriers = ((data if data in group else next(iter(group)),), (name,))
            found[data] = Sequence(mask == 0, mask.shape[1], carriers, None, True)
    named = [match for name in group if (match := _NAMED_BY_PREFIX.fullmatch(str(name)))]
    with_data = {match[1] for match in named if match[2] != "attention_mask"}
    for prefix in sorted({match[1] for match in named}):
        others = {other for other in with_data if len(other) > len(prefix)}
        found[prefix] = _by_prefix(group, prefix, others)
    return {name: sequence for name, sequence in found.items() if sequence is not None}


def _after_cache(sequence: Sequence, positions: Any) -> Sequence:
    """Generation leaves out a mask that has no padding, but says how far it has come."""
    if sequence.stated or not _is_matrix(positions) or positions.is_meta:
        return sequence
    shape = len(sequence.real), int(positions[0, 0]) + sequence.length
    return sequence._replace(real=sequence.real.new_ones(shape))


def sequences_in(inputs: dict[Any, Any]) -> dict[Path, Sequence]:
    """Of the arguments, and of each dictionary among them. The text comes before the decoder's."""
    if not mentions_tokens(inputs) and all(isinstance(v, Tensor) for v in inputs.values()):
        return {}
    groups: dict[Path, dict[Any, Tensor]] = {}
    for path, tensor in tensor_paths(inputs):
        if not tensor.is_nested:
            groups.setdefault(path[:-1], {})[path[-1]] = tensor
    found = {
        (*place, name): sequence._replace(
            carriers=tuple((*place, *path) for path in sequence.carriers),
            ids=sequence.ids and (*place, *sequence.ids),
            spectrogram=sequence.spectrogram and (*place, *sequence.spectrogram),
        )
        for place, group in groups.items()
        for name, sequence in _in_group(group).items()
    }
    if ("",) in found and not inputs.keys().isdisjoint(("cache", "past_key_values")):
        found["",] = _after_cache(found["",], inputs.get("position_ids"))
    return found


def mentions_tokens(inputs: dict[Any, Any]) -> bool:
    """A quick test for whether `sequences_in` could find something among the arguments."""
    return any(str(name).endswith(_ENDINGS) and value is not None for name, value in inputs.items())


def is_waveform(path: Path, tensor: Tensor) -> bool:
    """[row, sample], whose samples become frames."""
    return path[-1] == "input_values" and tensor.ndim == 2


def starts_afresh(inputs: dict[Any, Any]) -> bool:
    """A vision tower or a decoder, to which the masks of the calls around it do not apply."""
    return "pixel_values" in inputs or isinstance(inputs.get("tgt"), Tensor)


def unread_masks(inputs: dict[Any, Any]) -> dict[str, Tensor]:
    """Under these names a mask may mark either the padding or the tokens."""
    return {n: v for n, v in inputs.items() if _OTHER_MASK.fullmatch(str(n)) and _is_matrix(v)}
