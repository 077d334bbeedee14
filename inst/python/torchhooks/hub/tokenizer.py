"""Tokenizing texts as a model's own tokenizer does, within the model's limit.

The tokens are made readable, and get their places in the text and their words.
"""

import json
import re
import threading
import weakref
from bisect import bisect_right
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import nn

from ..modules.models import type_name, unwrap
from ..utils.errors import InputError
from ..utils.interrupts import checkpoint
from ..utils.packages import require
from ..utils.rows import Rows
from ..values.tokens import NUMBERS, TokenColumns
from .config import main_input, transformers_config
from .files import WAY_OUT, ModelFiles

NO_LIMIT = 1_000_000  # tokenizers report a missing limit as a huge number
_POSITION_SETTINGS = ("max_position_embeddings", "max_target_positions", "max_seq_len")
_SENTENCE_SETTINGS = "sentence_bert_config.json"
_AT_ONCE = 4096
_WORD = re.compile(r"\S+")
_BROKEN = "\ufffd"  # what a part of a character decodes to
_MOST_BYTES = 4  # of one character
_NOWHERE = (-1, -1)

Span = tuple[int, int]  # a token's start and end in its text
Encoded = tuple[str, list[int], list[Span]]  # a text, its token ids and their spans


def _max_positions(model: nn.Module, side: str) -> int:
    """Return how many tokens the "encoder" or "decoder" has positions for."""
    model_config = transformers_config(model)
    has_sides = getattr(model_config, "is_encoder_decoder", False)
    side_config = getattr(model_config, side, None) if has_sides else None
    # A model that also takes sounds or pictures has other positions for those.
    config = side_config or getattr(model_config, "text_config", None) or model_config
    names = (f"max_{side}_position_embeddings", *_POSITION_SETTINGS)
    count = next(filter(None, (getattr(config, name, None) for name in names)), NO_LIMIT)
    towers = (layer for path, layer in model.named_modules() if path.rpartition(".")[2] == side)
    for module in (next(towers, model) if side_config else model).modules():
        # RoBERTa and its kin number their positions from after the padding token's id.
        table = getattr(getattr(module, "position_embeddings", None), "weight", ())
        if len(table) == count and isinstance(getattr(module, "padding_idx", None), int):
            return int(count - vars(module)["padding_idx"] - 1)
    return int(count) if count > 0 else NO_LIMIT


def _sentence_settings(files: ModelFiles) -> tuple[dict[str, Any], bool]:
    """Return the settings of a sentence-transformers model, and whether they could be looked up.

    They are fetched along with the tokenizer, so that they are in the cache whenever it is.
    """
    try:
        file = files.find(_SENTENCE_SETTINGS)
    except OSError:
        return {}, False
    if file is None:
        return {}, files.is_known_to_lack(_SENTENCE_SETTINGS)
    return json.loads(file.read_bytes()), True


class Tokenizer:
    """A wrapper of a model's transformers tokenizer that knows the model's limits and padding.

    The attributes from `limit` on are set by `follow_configuration`.

    Attributes:
        backend: The tokenizer that transformers loaded.
        label: A function that returns the text of one token id.
        is_limit_known: Whether a limit of sentence-transformers could be looked up.
        limit: The number of tokens that the model was made for.
        most: The number of tokens that it has positions for, which may be more.
        decoder_limit: The same as `limit`, for the decoder.
        pad_id: The id to pad with.
        lone_id: The id that stands for a text without any tokens.
    """

    def __init__(self, files: ModelFiles) -> None:
        self.backend = backend = files.preprocessing("AutoTokenizer")
        if len(backend) <= len(set(backend.all_special_ids)):
            raise InputError(f"'{files.name}' has no tokenizer files. {WAY_OUT}")
        self._stated, self.is_limit_known = _sentence_settings(files)
        self._lowers = False
        if self._stated.get("do_lower_case"):
            self._lower_the_case()
        self.label: Callable[[int], str] = cache(lambda token: backend.decode([token]))
        self._lock = threading.Lock()
        self._settings = [object()]  # equal to no real settings, so that the first ones are read

    def _lower_the_case(self) -> None:
        """Do that inside a fast backend, so that its offsets still point into the user's text."""
        if (core := getattr(self.backend, "backend_tokenizer", None)) is None:
            self._lowers = True
            return
        normalizers = require("tokenizers").normalizers
        steps = [normalizers.Lowercase(), core.normalizer]
        core.normalizer = normalizers.Sequence([step for step in steps if step is not None])

    def follow_configuration(self, model: nn.Module) -> "Tokenizer":
        """Update the limits and ids from the model's configuration, which the user may change."""
        config, backend = transformers_config(model), self.backend
        settings = [getattr(config, name, None) for name in (*_POSITION_SETTINGS, "pad_token_id")]
        if settings == self._settings:
            return self
        self.most = _max_positions(model, "encoder")
        self.limit = min(backend.model_max_length, self.most)
        self.decoder_limit = min(backend.model_max_length, _max_positions(model, "decoder"))
        pad_ids = (backend.pad_token_id, getattr(config, "pad_token_id", None))
        self.pad_id = next((i for i in (*pad_ids, backend.eos_token_id) if i is not None), 0)
        start_ids = (backend.bos_token_id, backend.eos_token_id, self.pad_id)
        self.lone_id = next(i for i in start_ids if i is not None)
        self._settings = settings
        return self

    @property
    def stated_limit(self) -> int:
        """Return the limit that a sentence-transformers folder states, or else `limit`."""
        stated = self._stated.get("max_seq_length")
        return int(min(stated, self.most) if stated else self.limit)

    def tokenize(self, limit: int, **texts_and_options: Any) -> Any:
        """Call the backend, and cut each text to `limit` tokens."""
        options = {"return_attention_mask": False, "truncation": True, "max_length": limit}
        for name in ("text", "text_pair") if self._lowers else ():
            if texts := texts_and_options.get(name):
                is_one = isinstance(texts, str)
                texts_and_options[name] = texts.lower() if is_one else list(map(str.lower, texts))
        with self._lock:  # the backend keeps the limit as its own state while it works
            return self.backend(**options, **texts_and_options)

    def encode(self, limit: int, **texts: Sequence[str]) -> tuple[dict[str, list[Any]], int]:
        """Return each row's ids (for pairs also their types), and how many rows were cut."""
        # One token of room shows which rows are too long without encoding all of them.
        encoded = dict(self.tokenize(limit + 1, **texts))
        too_long = [row for row, ids in enumerate(encoded["input_ids"]) if len(ids) > limit]
        for row in too_long:
            cut = self.tokenize(limit, **{name: [column[row]] for name, column in texts.items()})
            for name, rows in encoded.items():
                rows[row] = cut[name][0]
        columns = {"input_ids": [ids or [self.lone_id] for ids in encoded["input_ids"]]}
        if "text_pair" in texts and "token_type_ids" in encoded:
            columns["token_type_ids"] = [types or [0] for types in encoded["token_type_ids"]]
        return columns, len(too_long)


_tokenizers: "weakref.WeakKeyDictionary[nn.Module, Tokenizer]" = weakref.WeakKeyDictionary()


def tokenizer_of(model: nn.Module) -> Tokenizer:
    """Return the model's tokenizer, or that of the pretrained text model inside it."""
    for module in unwrap(model).modules():
        takes_ids = main_input(module) == "input_ids"
        files = ModelFiles.of(module) if takes_ids or module is unwrap(model) else None
        if files is not None:
            if module not in _tokenizers:
                _tokenizers[module] = Tokenizer(files)
            return _tokenizers[module].follow_configuration(module)
    raise InputError(
        f"{type_name(model)} has no tokenizer; a text model from load_model() does. {WAY_OUT}"
    )


def _is_readable(label: str) -> bool:
    return bool(label) and _BROKEN not in label


def _searched_spans(backend: Any, text: str, ids: list[int], special: list[int]) -> list[Span]:
    """Find each token's text from left to right, for a backend that gives no offsets."""
    spans: list[Span] = []
    cursor = 0
    while len(spans) < len(ids):
        first = len(spans)
        # One character may be spread over several tokens, which then share its span.
        runs = [backend.decode(ids[first : first + n]) for n in range(1, _MOST_BYTES + 1)]
        count = next((n for n, run in enumerate(runs, 1) if _is_readable(run)), 1)
        piece = runs[count - 1].removeprefix("##")
        match = re.compile(re.escape(piece), re.IGNORECASE).search(text, cursor) if piece else None
        if special[first] or match is None:
            spans.append(_NOWHERE)
        else:
            spans += [match.span()] * min(count, len(ids) - first)
            cursor = match.end()
    return spans


def encoded_rows(
    tokenizer: Tokenizer, texts: list[str], pairs: list[str] | None, limit: int
) -> list[Encoded]:
    """Return each row's text, its ids as the model gets them, and their spans.

    The two texts of a pair are joined with a space.
    """
    backend = tokenizer.backend
    has_offsets = bool(getattr(backend, "is_fast", False))
    options = {"return_special_tokens_mask": True, "return_offsets_mapping": has_offsets}
    encoded = tokenizer.tokenize(limit, text=texts, text_pair=pairs, **options)
    rows = []
    for row, (first, ids) in enumerate(zip(texts, encoded["input_ids"], strict=True)):
        text = first if pairs is None else f"{first} {pairs[row]}"
        special = encoded["special_tokens_mask"][row]
        if not ids:
            rows.append((text, [tokenizer.lone_id], [_NOWHERE]))
        elif has_offsets:
            spans = encoded["offset_mapping"][row]
            if pairs is not None:
                shifts = [len(first) + 1 if side else 0 for side in encoded.sequence_ids(row)]
                spans = [
                    (start + shift, end + shift)
                    for (start, end), shift in zip(spans, shifts, strict=True)
                ]
            marked = zip(spans, special, strict=True)
            spans = [_NOWHERE if is_special else span for span, is_special in marked]
            rows.append((text, ids, spans))
        else:
            rows.append((text, ids, _searched_spans(backend, text, ids, special)))
    return rows


def readable_label(tokenizer: Tokenizer, id: int, text: str, start: int, end: int) -> str:
    """Return a token's text, or the span that it covers if it does not decode by itself.

    SentencePiece's lone space has no text, and the span of the letter that follows it, so it is
    shown as a space.
    """
    label = tokenizer.label(id)
    if _is_readable(label) or start < 0:
        return label
    is_space = tokenizer.backend.convert_ids_to_tokens(id) == "\u2581"
    return " " if is_space else (text[start:end] or " ")


def decoded_row(tokenizer: Tokenizer, ids: list[int]) -> Encoded:
    """Return the text and spans of ids that were never a text, such as generated ones."""
    special = set(tokenizer.backend.all_special_ids)
    prefixes = [
        tokenizer.backend.decode(ids[:n], skip_special_tokens=True) for n in range(len(ids) + 1)
    ]
    starts = (len(text.rstrip(_BROKEN)) for text in prefixes)
    bounds = zip(ids, starts, map(len, prefixes[1:]), strict=False)
    spans = [_NOWHERE if id in special else (start, end) for id, start, end in bounds]
    return prefixes[-1], ids, spans


def token_columns(
    tokenizer: Tokenizer, rows: Rows, encode: Callable[[Rows], list[Encoded]]
) -> TokenColumns:
    """Build the token table of some rows.

    Words are split at spaces. A token that is only a part of a character shows all of it.
    """
    labels: list[str] = []
    tables = []
    for first in range(0, len(rows), _AT_ONCE):
        checkpoint()
        numbers = []
        for row, (text, ids, spans) in enumerate(encode(rows[first : first + _AT_ONCE]), first):
            ends = [word.end() for word in _WORD.finditer(text)]
            for place, (id, (start, end)) in enumerate(zip(ids, spans, strict=True)):
                label = readable_label(tokenizer, id, text, start, end)
                word = min(bisect_right(ends, start), len(ends) - 1) if start >= 0 else -1
                labels.append(label)
                numbers.append((row, place, id, word, start, end))
        tables.append(torch.tensor(numbers, dtype=torch.int32))
    by_name = zip(NUMBERS, torch.cat(tables).unbind(1), strict=True)
    columns = {name: column.long() if name == "row" else column.clone() for name, column in by_name}
    return columns | {"token": labels}
