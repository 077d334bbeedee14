"""The search of a call's arguments for their runs of tokens. Nothing else looks for masks.

The model's own arguments are read. An inner call's mask counts only for tokens that those leave
unexplained, as when a wrapper makes the mask itself.
"""

import re
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..utils.nested import Path, tensor_paths
from ..utils.types import Nested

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
    length: int  # the number of this pass's own columns, which are the last
    carriers: tuple[Path, ...]  # the arguments that have these tokens
    ids: Path | None
    stated: bool  # whether a mask gave `real`; without one, no padding is assumed
    spectrogram: Path | None = None  # an argument [row, band, frame] that has them as its frames

    @property
    def current(self) -> Tensor:
        """Return the mask of this pass's own tokens, without those in a cache."""
        return self.real[:, self.real.shape[1] - self.length :]

    @property
    def is_padded(self) -> bool:
        return self.stated and not bool(self.real.all())


def _is_matrix(value: object) -> bool:
    return isinstance(value, Tensor) and value.ndim == 2 and not value.is_nested


def _real_tokens(mask: Tensor) -> Tensor:
    """Return a mask that is true for tokens.

    An ordinary mask marks tokens by 1. One that is added to scores marks padding by a negative
    number.
    """
    if not mask.is_floating_point():
        return mask != 0
    return torch.where((mask < 0).any() | ~mask.any(), mask >= 0, mask != 0)


def _by_prefix(group: dict[Any, Tensor], prefix: str, longer_prefixes: set[str]) -> Sequence | None:
    """Return the sequence of the arguments whose names start with `prefix`, such as "decoder_"."""
    mask = group.get(f"{prefix}attention_mask")
    mask = mask if _is_matrix(mask) else None
    stand_ins = {"": [next(iter(group))], "encoder_": ["encoder_hidden_states"]}.get(prefix, [])
    ranks = {f"{prefix}input_ids": 2, f"{prefix}inputs_embeds": 3}
    main = next((name for name in ranks if name in group and group[name].ndim > 1), None)
    if main is not None and (mask is not None or group[main].ndim == ranks[main]):
        shape = group[main].shape[:2]
    elif mask is not None and stand_ins:
        main, shape = stand_ins[0], mask.shape
    else:
        return None
    if mask is None:
        real = torch.ones(shape, dtype=torch.bool, device=group[main].device)
    else:
        real = _real_tokens(mask)

    def carries(name: object) -> bool:
        text = str(name)
        has_prefix = text.startswith(prefix) and not text.startswith(tuple(longer_prefixes))
        is_per_token = name == main or (has_prefix and bool(_PER_TOKEN.fullmatch(text)))
        return is_per_token and group[name].shape[:2] in (shape, real.shape)

    carriers = tuple((name,) for name in group if carries(name))
    ids = (main,) if main == f"{prefix}input_ids" else None
    main_shape = group[main].shape if main in group else ()
    has_frames_last = len(main_shape) == 3 and main_shape[1] != main_shape[2] == shape[1]
    spectrogram = (main,) if main == "input_features" and has_frames_last else None
    length = min(shape[1], real.shape[1])
    return Sequence(real, length, carriers, ids, stated=mask is not None, spectrogram=spectrogram)


def _in_group(group: dict[Any, Tensor]) -> dict[str, Sequence]:
    sequences: dict[str, Sequence | None] = {}
    for name, data in _PADDING_MASKS.items():
        mask = group.get(name)
        if mask is not None and _is_matrix(mask) and group.get("query") is group.get("key"):
            carriers = ((data if data in group else next(iter(group)),), (name,))
            sequences[data] = Sequence(mask == 0, mask.shape[1], carriers, None, True)
    matches = [match for name in group if (match := _NAMED_BY_PREFIX.fullmatch(str(name)))]
    with_data = {match[1] for match in matches if match[2] != "attention_mask"}
    for prefix in sorted({match[1] for match in matches}):
        longer_prefixes = {other for other in with_data if len(other) > len(prefix)}
        sequences[prefix] = _by_prefix(group, prefix, longer_prefixes)
    return {name: sequence for name, sequence in sequences.items() if sequence is not None}


def _after_cache(sequence: Sequence, position_ids: Nested) -> Sequence:
    """Add the cached tokens to a sequence that came without a mask.

    Generation leaves out a mask that has no padding, but its `position_ids` say how far it has
    come.
    """
    if sequence.stated or not _is_matrix(position_ids) or position_ids.is_meta:
        return sequence
    shape = len(sequence.real), int(position_ids[0, 0]) + sequence.length
    return sequence._replace(real=sequence.real.new_ones(shape))


def sequences_in(inputs: dict[Any, Any]) -> dict[Path, Sequence]:
    """Find the sequences among the arguments, and in each dictionary among them.

    The input's text comes before the decoder's.
    """
    if not mentions_tokens(inputs) and all(isinstance(v, Tensor) for v in inputs.values()):
        return {}
    groups: dict[Path, dict[Any, Tensor]] = {}
    for path, tensor in tensor_paths(inputs):
        if not tensor.is_nested:
            groups.setdefault(path[:-1], {})[path[-1]] = tensor
    sequences = {
        (*place, name): sequence._replace(
            carriers=tuple((*place, *path) for path in sequence.carriers),
            ids=(*place, *sequence.ids) if sequence.ids else None,
            spectrogram=(*place, *sequence.spectrogram) if sequence.spectrogram else None,
        )
        for place, group in groups.items()
        for name, sequence in _in_group(group).items()
    }
    if ("",) in sequences and not inputs.keys().isdisjoint(("cache", "past_key_values")):
        sequences["",] = _after_cache(sequences["",], inputs.get("position_ids"))
    return sequences


def mentions_tokens(inputs: dict[Any, Any]) -> bool:
    """Test quickly whether `sequences_in` could find something among the arguments."""
    return any(str(name).endswith(_ENDINGS) and value is not None for name, value in inputs.items())


def is_waveform(path: Path, tensor: Tensor) -> bool:
    """Return whether an argument is a sound as [row, sample], whose samples become frames."""
    return path[-1] == "input_values" and tensor.ndim == 2


def starts_afresh(inputs: dict[Any, Any]) -> bool:
    """Return whether these are the arguments of a vision tower or a decoder.

    The masks of the calls around such a module do not apply to it.
    """
    return "pixel_values" in inputs or isinstance(inputs.get("tgt"), Tensor)


def unread_masks(inputs: dict[Any, Any]) -> dict[str, Tensor]:
    """Return the masks whose names do not tell whether they mark the padding or the tokens."""
    return {n: v for n, v in inputs.items() if _OTHER_MASK.fullmatch(str(n)) and _is_matrix(v)}
