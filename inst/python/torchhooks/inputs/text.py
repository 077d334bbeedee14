"""Texts as input."""

import itertools
from array import array
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..hub.config import start_token, transformers_config
from ..hub.tokenizer import NO_LIMIT, Tokenizer, tokenizer_of
from ..hub.tokens import Encoded, encoded_rows, token_columns
from ..modules.call_stack import Arguments, accepts
from ..modules.models import type_name, unwrap
from ..utils.errors import ArgumentError, InputError, counted, warn
from ..utils.interrupts import checkpoint
from ..utils.rows import Rows
from ..values.tokens import TokenColumns
from .described import Texts
from .source import Source, split

_ENCODED_AT_ONCE = 4096
_PADDING_PER_BATCH = 96  # tokens
_IDS, _DECODER_IDS = "input_ids", "decoder_input_ids"


class _Tokens:
    """What a result needs in order to tell its tokens, without the model."""

    def __init__(self, texts: Texts, tokenizer: Tokenizer, limit: int, longest: int) -> None:
        self._texts, self._tokenizer, self._limit, self.longest = texts, tokenizer, limit, longest

    def _encoded(self, rows: Rows) -> list[Encoded]:
        first, second = self._texts.items, self._texts.pair
        pairs = second and [second[row] for row in rows]
        return encoded_rows(self._tokenizer, [first[row] for row in rows], pairs, self._limit)

    def token_columns(self, rows: Rows) -> TokenColumns:
        return token_columns(self._tokenizer, rows, self._encoded)


def is_encoder_decoder(model: nn.Module) -> bool:
    return bool(getattr(transformers_config(model), "is_encoder_decoder", False))


def _limit(texts: Texts, tokenizer: Tokenizer, default: int) -> int:
    if texts.max_length is None:
        return default
    fewest = tokenizer.backend.num_special_tokens_to_add(texts.pair is not None) + 1
    if not fewest + (texts.pair is not None) <= texts.max_length <= tokenizer.most:
        raise ArgumentError(
            f"`max_length` must leave room beside the {fewest - 1} special tokens, and the model "
            f"takes at most {tokenizer.most}; it is {texts.max_length}."
        )
    return texts.max_length


class TextSource(Source):
    """Keeps token ids as compact arrays, since batching by length needs them all beforehand.

    With `to_decoder`, the texts go with a sound or a picture, and are the decoder's.
    """

    pads_itself = True

    def __init__(self, model: nn.Module, texts: Texts, to_decoder: bool = False) -> None:
        super().__init__(model, len(texts))
        self.text, self.names, self._described = self, texts.names, texts
        self._tokenizer = tokenizer = tokenizer_of(model)
        self._columns: dict[str, list[array[int]]] = {}
        if to_decoder and (texts.pair or texts.decoder):
            raise InputError("Beside a sound or a picture, texts are the decoder's, with no pair.")
        if not to_decoder:
            own = tokenizer.stated_limit if texts.heeds_stated_limit else tokenizer.limit
            self._limit = limit = _limit(texts, tokenizer, own)
            self._encode(limit, dict, text=texts.items, text_pair=texts.pair)
            self.texts = _Tokens(texts, tokenizer, limit, max(map(len, self._columns[_IDS])))
        if to_decoder or texts.decoder:
            if not is_encoder_decoder(model):
                raise InputError(f"{type_name(model)} has no decoder beside an encoder.")
            limit = min(texts.max_length or NO_LIMIT, tokenizer.decoder_limit)
            self._encode(limit, self._for_decoder, text_target=texts.decoder or texts.items)
        self._choose_arguments(model)

    def _choose_arguments(self, model: nn.Module) -> None:
        if not accepts(unwrap(model), "token_type_ids"):
            self._columns.pop("token_type_ids", None)
        self._sequences = [name for name in (_IDS, _DECODER_IDS) if name in self._columns]
        masks = {name: name.replace(_IDS, "attention_mask") for name in self._sequences}
        self._masks = {name: mask for name, mask in masks.items() if accepts(unwrap(model), mask)}
        self.takes_mask = self._masks == masks

    def _encode(self, limit: int, finish: Callable[[Any], Any], **given: Any) -> None:
        given, truncated = {name: own for name, own in given.items() if own}, 0
        for rows in split(self.all_rows(), _ENCODED_AT_ONCE):
            checkpoint()
            chunk = {name: own[rows[0] : rows[-1] + 1] for name, own in given.items()}
            encoded, cut = self._tokenizer.encode(limit, **chunk)
            for name, own in finish(encoded).items():
                self._columns.setdefault(name, []).extend(array("i", ids) for ids in own)
            truncated += cut
        if truncated:
            whose = "the model's " * (self._described.max_length is None)
            what = "decoder texts" if "text_target" in given else "sentences"
            warn(
                "truncated",
                f"{truncated} of {self.size} {what} had more than {whose}{limit} tokens and were "
                "truncated.",
            )

    def _for_decoder(self, encoded: dict[str, list[Any]]) -> dict[str, list[Any]]:
        """As `labels` would give: each position has the token before the one that it predicts."""
        model, start = unwrap(self.model), start_token(self.model)
        pads = getattr(transformers_config(model), "pad_token_id", None) is not None  # as it needs
        shift: Any = pads and getattr(model, "prepare_decoder_input_ids_from_labels", None)

        def shifted(ids: list[int]) -> Any:
            if _IDS not in self._columns and ids[0] == start:  # Whisper's tokenizer adds it
                return ids[:-1] or ids
            return shift(torch.tensor([ids]))[0].tolist() if shift else [start, *ids[:-1]]

        return {_DECODER_IDS: [shifted(ids) for ids in encoded[_IDS]]}

    def decoder_tokens(self) -> list[list[str]] | None:
        """What each position of the decoder is given."""
        rows = self._columns.get(_DECODER_IDS, ())
        return [[self._tokenizer.label(token) for token in ids] for ids in rows] or None

    def lengths(self, row: int) -> tuple[int, ...]:
        return tuple(len(self._columns[name][row]) for name in self._sequences)

    def length(self, row: int) -> int:
        return sum(self.lengths(row))

    def _padded(self, columns: dict[str, Sequence[Any]]) -> Arguments:
        """On the right: left padding would shift a text's positions with its batch."""
        found: dict[str, Tensor] = {}
        for name, rows in columns.items():
            filling = self._tokenizer.pad_id if name in self._sequences else 0
            own = [torch.as_tensor(ids, dtype=torch.int64) for ids in rows]
            found[name] = nn.utils.rnn.pad_sequence(own, batch_first=True, padding_value=filling)
            if name in self._masks:
                lengths = torch.tensor([[len(ids)] for ids in rows])
                found[self._masks[name]] = (torch.arange(found[name].shape[1]) < lengths).long()
        return (), {name: self.placement.move(tensor, False) for name, tensor in found.items()}

    def arguments(self, rows: Rows) -> Arguments:
        return self._padded({n: [own[row] for row in rows] for n, own in self._columns.items()})

    def extremes(self) -> Arguments:
        columns = self._columns.items()
        return self._padded({n: [max(own, key=len), min(own, key=len)] for n, own in columns})

    def by_length(self, rows: Rows, batch_size: int | None, padded: bool) -> Iterator[Rows]:
        """Batches of similar lengths, the longest first; unless `padded`, of equal lengths."""
        if padded:
            return self._similar_lengths(sorted(rows, key=self.length, reverse=True), batch_size)
        groups = itertools.groupby(sorted(rows, key=self.lengths, reverse=True), self.lengths)
        return (part for _, group in groups for part in split(list(group), batch_size))

    def _similar_lengths(self, longest_first: Rows, batch_size: int | None) -> Iterator[Rows]:
        """End a batch early once its padding costs more than another pass would."""
        group: list[int] = []
        padding = 0
        for row in longest_first:
            padding += self.length(group[0]) - self.length(row) if group else 0
            if len(group) == batch_size or padding > _PADDING_PER_BATCH:
                yield group
                group, padding = [], 0
            group.append(row)
        yield group

    def contents(self, files: bool = True) -> Iterator[bytes | memoryview]:
        return (repr(ids.tolist()).encode() for own in self._columns.values() for ids in own)

    def steps(self) -> list[str]:
        backend, steps = type(self._tokenizer.backend).__name__, []
        if _IDS in self._columns:
            rows = counted(len(self._described), "pair" if self._described.pair else "text")
            steps.append(f"Split {rows} into tokens with {backend}, and add its special ones.")
            steps += [f"Cut to at most {self._limit} tokens."] * (self._limit < NO_LIMIT)
        if _DECODER_IDS in self._columns:
            steps.append("Give the decoder its start token, then its text less the last token.")
        return [*steps, "Pad on the right to the longest of a batch."]


class IdSource(TextSource):
    """Rows of token ids that an analysis has put together itself."""

    def __init__(self, model: nn.Module, rows: Sequence[Sequence[int]]) -> None:
        Source.__init__(self, model, len(rows))
        self.text, self._tokenizer = self, tokenizer_of(model)
        self._columns = {_IDS: [array("i", ids) for ids in rows]}
        self._choose_arguments(model)


def made_up_texts(model: nn.Module, tokenizer: Tokenizer) -> IdSource:
    """A long and a short one, of ordinary tokens."""
    one, other = (tokenizer.backend.vocab_size // share for share in (2, 3))
    return IdSource(model, [[one, other] * 3, [other, one]])
