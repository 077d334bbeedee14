"""Texts as input."""

import itertools
from array import array
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..hub.config import start_token, transformers_config
from ..hub.spans import AT_ONCE, Encoded, encoded_rows, token_columns
from ..hub.tokenizer import NO_LIMIT, Tokenizer, tokenizer_of
from ..modules.call_stack import Arguments, accepts
from ..modules.models import type_name, unwrap
from ..utils.errors import ArgumentError, InputError, counted, warn
from ..utils.interrupts import checkpoint
from ..utils.rows import Rows
from ..values.tokens import TokenColumns
from .described import Texts
from .source import Source, split
from .tokenized import mention_second_starts, tokenized_texts

_PADDING_PER_BATCH = 96  # tokens
_SHORTEST_STATED_LIMIT = 64
_IDS, _DECODER_IDS = "input_ids", "decoder_input_ids"


class _Tokens:
    """The texts and tokenizer from which a result builds its token table, without the model."""

    def __init__(self, texts: Texts, tokenizer: Tokenizer, limit: int, longest: int) -> None:
        self._texts, self._tokenizer, self._limit, self.longest = texts, tokenizer, limit, longest

    def _encoded(self, rows: Rows) -> list[Encoded]:
        first, second = self._texts.items, self._texts.pair
        pairs = [second[row] for row in rows] if second else None
        return encoded_rows(self._tokenizer, [first[row] for row in rows], pairs, self._limit)

    def token_columns(self, rows: Rows) -> TokenColumns:
        return token_columns(self._tokenizer, rows, self._encoded)

    def text_of(self, row: int) -> str:
        pair = self._texts.pair
        return f"{self._texts.items[row]} {pair[row]}" if pair else str(self._texts.items[row])


def is_encoder_decoder(model: nn.Module) -> bool:
    return bool(getattr(transformers_config(model), "is_encoder_decoder", False))


def decoder_ids(model: nn.Module, ids: list[int], reads_text: bool) -> list[int]:
    """Shift a text's ids as `labels` would, so each position has the token before its target.

    `reads_text` says whether the encoder's input is a text.
    """
    model, start = unwrap(model), start_token(model)
    if not reads_text and ids[0] == start:  # Whisper's tokenizer adds it
        return ids[:-1] or ids
    shift = getattr(model, "prepare_decoder_input_ids_from_labels", None)
    if shift is None or getattr(transformers_config(model), "pad_token_id", None) is None:
        return [start, *ids[:-1]]  # the model's own method works only with a padding token
    return list(shift(torch.tensor([ids]))[0].tolist())


def decoder_prompts(model: nn.Module, texts: list[str], reads_text: bool) -> list[list[int]]:
    """Return what a decoder is given so that its last position predicts what follows each text."""
    frame, *tokenized = tokenized_texts(tokenizer_of(model), ["a", *texts], of_output=True)
    prompts = []
    for text in tokenized:
        whole = frame.before + text.ids + frame.ids[:1] + frame.after
        prompts.append(decoder_ids(model, whole, reads_text))
        del prompts[-1][len(prompts[-1]) - len(frame.after) :]
    return prompts


def _limit(texts: Texts, tokenizer: Tokenizer, default: int) -> int:
    """Return the number of tokens to cut texts to: a valid `max_length`, or else `default`."""
    if texts.max_length is None:
        return default
    is_pair = texts.pair is not None
    special = tokenizer.backend.num_special_tokens_to_add(is_pair)
    fewest = special + (2 if is_pair else 1)  # a token of each text
    if not fewest <= texts.max_length <= tokenizer.most:
        raise ArgumentError(
            f"`max_length` must leave room beside the {special} special tokens, and the model "
            f"takes at most {tokenizer.most}; it is {texts.max_length}."
        )
    return texts.max_length


class TextSource(Source):
    """A source of tokenized texts, padded batch by batch.

    It keeps the token ids as compact arrays, since batching by length needs them all beforehand.
    With `to_decoder`, the texts go with a sound or a picture, and are the decoder's.
    """

    pads_itself = True

    def __init__(self, model: nn.Module, texts: Texts, to_decoder: bool = False) -> None:
        super().__init__(model, len(texts))
        self.text = self
        self._described, self.names = texts, texts.names
        self._tokenizer = tokenizer = tokenizer_of(model)
        self._columns: dict[str, list[array[int]]] = {}
        if to_decoder and (texts.pair or texts.decoder):
            raise InputError("Beside a sound or a picture, texts are the decoder's, with no pair.")
        if not to_decoder:
            default = tokenizer.stated_limit if texts.heeds_stated_limit else tokenizer.limit
            self._limit = limit = _limit(texts, tokenizer, default)
            was_cut = self._encode(limit, dict, text=texts.items, text_pair=texts.pair)
            self.texts = _Tokens(texts, tokenizer, limit, max(map(len, self._columns[_IDS])))
            mention_second_starts(tokenizer, self._columns[_IDS])
            if texts.max_length is None and not was_cut:
                self._mention_stated_limit(self.texts.longest)
        if to_decoder or texts.decoder:
            if not is_encoder_decoder(model):
                raise InputError(f"{type_name(model)} has no decoder beside an encoder.")
            limit = min(texts.max_length or NO_LIMIT, tokenizer.decoder_limit)
            self._encode(limit, self._for_decoder, text_target=texts.decoder or texts.items)
        self._choose_arguments(model)

    def _mention_stated_limit(self, longest: int) -> None:
        tokenizer = self._tokenizer
        if longest > tokenizer.stated_limit:
            warn(
                "long_text",
                f"The longest text has {longest} tokens, but the model was made for "
                f"{tokenizer.stated_limit}. It gets them all; as_texts() would cut them, as "
                "sentence-transformers does.",
            )
        heeds = self._described.heeds_stated_limit
        if heeds and not tokenizer.is_limit_known and longest > _SHORTEST_STATED_LIMIT:
            warn(
                "long_text",
                "Whether the model has a limit for sentence-transformers could not be looked up, "
                f"so texts keep up to {tokenizer.limit} tokens. Go online once, or give "
                "`max_length`.",
            )

    def _choose_arguments(self, model: nn.Module) -> None:
        """Keep the token types and add attention masks only where the model takes them."""
        if not accepts(unwrap(model), "token_type_ids"):
            self._columns.pop("token_type_ids", None)
        self._sequences = [name for name in (_IDS, _DECODER_IDS) if name in self._columns]
        masks = {name: name.replace(_IDS, "attention_mask") for name in self._sequences}
        self._masks = {name: mask for name, mask in masks.items() if accepts(unwrap(model), mask)}
        self.takes_mask = self._masks == masks

    def _encode(
        self, limit: int, finish: Callable[[Any], Any], **text_columns: Sequence[str] | None
    ) -> bool:
        """Tokenize all rows, keep the ids as `finish` gives them, and return if any were cut."""
        supplied = {name: texts for name, texts in text_columns.items() if texts}
        truncated = 0
        for rows in split(self.all_rows(), AT_ONCE):
            checkpoint()
            chunk = {name: texts[rows[0] : rows[-1] + 1] for name, texts in supplied.items()}
            encoded, cut = self._tokenizer.encode(limit, **chunk)
            for name, column in finish(encoded).items():
                self._columns.setdefault(name, []).extend(array("i", ids) for ids in column)
            truncated += cut
        if truncated:
            whose = "the model's " if self._described.max_length is None else ""
            what = "decoder texts" if "text_target" in supplied else "sentences"
            stated = self._tokenizer.stated_limit
            advice = f" The model was made for {stated}, to which as_texts() would cut them."
            is_beyond = whose and what == "sentences" and stated < limit
            warn(
                "truncated",
                f"{truncated} of {self.size} {what} had more than {whose}{limit} tokens and were "
                f"truncated.{advice if is_beyond else ''}",
            )
        return bool(truncated)

    def _for_decoder(self, encoded: dict[str, list[Any]]) -> dict[str, list[Any]]:
        reads_text = _IDS in self._columns
        return {_DECODER_IDS: [decoder_ids(self.model, ids, reads_text) for ids in encoded[_IDS]]}

    def leave_decoder_open(self) -> bool:
        """End any decoder's texts with their own last token, and return whether there are any."""
        if _DECODER_IDS not in self._columns:
            return False
        texts = self._described.decoder or self._described.items
        prompts = decoder_prompts(self.model, texts, _IDS in self._columns)
        limit = min(self._described.max_length or NO_LIMIT, self._tokenizer.decoder_limit)
        self._columns[_DECODER_IDS] = [array("i", ids[:limit]) for ids in prompts]
        return any(texts)

    def decoder_tokens(self) -> list[list[str]] | None:
        """Return, for each row, the token that each position of the decoder is given."""
        rows = self._columns.get(_DECODER_IDS, ())
        return [list(map(self._tokenizer.output_label, ids)) for ids in rows] or None

    def lengths(self, row: int) -> tuple[int, ...]:
        return tuple(len(self._columns[name][row]) for name in self._sequences)

    def length(self, row: int) -> int:
        return sum(self.lengths(row))

    def _padded(self, columns: dict[str, Sequence[Any]]) -> Arguments:
        """Pad the rows on the right, and add their masks.

        Left padding would shift a text's positions with its batch.
        """
        kwargs: dict[str, Tensor] = {}
        for name, rows in columns.items():
            pad_value = self._tokenizer.pad_id if name in self._sequences else 0
            row_ids = [torch.as_tensor(ids, dtype=torch.int64) for ids in rows]
            kwargs[name] = nn.utils.rnn.pad_sequence(
                row_ids, batch_first=True, padding_value=pad_value
            )
            if name in self._masks:
                lengths = torch.tensor([[len(ids)] for ids in rows])
                kwargs[self._masks[name]] = (torch.arange(kwargs[name].shape[1]) < lengths).long()
        return (), {name: self.placement.move(tensor, False) for name, tensor in kwargs.items()}

    def arguments(self, rows: Rows) -> Arguments:
        columns = self._columns.items()
        return self._padded({name: [ids[row] for row in rows] for name, ids in columns})

    def extremes(self) -> Arguments:
        columns = self._columns.items()
        return self._padded({n: [max(ids, key=len), min(ids, key=len)] for n, ids in columns})

    def by_length(self, rows: Rows, batch_size: int | None, padded: bool) -> Iterator[Rows]:
        """Group rows of similar lengths, the longest first; unless `padded`, of equal lengths."""
        if padded:
            return self._similar_lengths(sorted(rows, key=self.length, reverse=True), batch_size)
        groups = itertools.groupby(sorted(rows, key=self.lengths, reverse=True), self.lengths)
        return (part for _, group in groups for part in split(list(group), batch_size))

    def _similar_lengths(self, longest_first: Rows, batch_size: int | None) -> Iterator[Rows]:
        """End a batch early once its padding costs more than another pass would."""
        group: list[int] = []
        padding = 0
        for row in longest_first:
            if group:
                padding += self.length(group[0]) - self.length(row)
            if len(group) == batch_size or padding > _PADDING_PER_BATCH:
                yield group
                group, padding = [], 0
            group.append(row)
        yield group

    def contents(self, files: bool = True) -> Iterator[bytes | memoryview]:
        return (repr(ids.tolist()).encode() for column in self._columns.values() for ids in column)

    def steps(self) -> list[str]:
        backend = type(self._tokenizer.backend).__name__
        steps = []
        if _IDS in self._columns:
            rows = counted(len(self._described), "pair" if self._described.pair else "text")
            steps.append(f"Split {rows} into tokens with {backend}, and add its special ones.")
            if self._limit < NO_LIMIT:
                steps.append(f"Cut to at most {self._limit} tokens.")
        if _DECODER_IDS in self._columns:
            steps.append("Give the decoder its start token, then its text less the last token.")
        return [*steps, "Pad on the right to the longest of a batch."]


class IdSource(TextSource):
    """A source of rows of token ids that an analysis has put together itself."""

    def __init__(self, model: nn.Module, rows: Sequence[Sequence[int]]) -> None:
        Source.__init__(self, model, len(rows))
        self.text = self
        self._tokenizer = tokenizer_of(model)
        self._columns = {_IDS: [array("i", ids) for ids in rows]}
        self._choose_arguments(model)


def made_up_texts(model: nn.Module, tokenizer: Tokenizer) -> IdSource:
    """Return a source of one long and one short text, made of ordinary tokens."""
    one, other = (tokenizer.backend.vocab_size // divisor for divisor in (2, 3))
    return IdSource(model, [[one, other] * 3, [other, one]])
