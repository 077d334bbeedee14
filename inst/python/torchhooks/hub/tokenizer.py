"""Tokenizing texts as a model's own tokenizer does, within the model's limit."""

import json
import threading
import weakref
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from torch import nn

from ..modules.models import type_name, unwrap
from ..utils.errors import InputError
from .config import transformers_config
from .files import WAY_OUT, ModelFiles

NO_LIMIT = 1_000_000  # tokenizers report a missing limit as a huge number
_POSITIONS = ("max_position_embeddings", "max_target_positions", "max_seq_len")


def _positions(model: nn.Module, side: str) -> int:
    """How many tokens the "encoder" or "decoder" has positions for."""
    whole = transformers_config(model)
    tower = getattr(whole, side, None) if getattr(whole, "is_encoder_decoder", False) else None
    config = tower or getattr(whole, "text_config", None) or whole  # not a sound's or a picture's
    names = (f"max_{side}_position_embeddings", *_POSITIONS)
    count = next(filter(None, (getattr(config, name, None) for name in names)), NO_LIMIT)
    towers = (own for path, own in model.named_modules() if path.rpartition(".")[2] == side)
    for module in (next(towers, model) if tower else model).modules():
        # RoBERTa and its kin number their positions from after the padding token's id.
        table = getattr(getattr(module, "position_embeddings", None), "weight", ())
        if len(table) == count and isinstance(getattr(module, "padding_idx", None), int):
            return int(count - vars(module)["padding_idx"] - 1)
    return int(count) if count > 0 else NO_LIMIT


class Tokenizer:
    """`limit` is the length that the model was made for, and `most` the one that it can take."""

    def __init__(self, files: ModelFiles) -> None:
        self._files = files
        self.backend = backend = files.preprocessing("AutoTokenizer")
        if len(backend) <= len(set(backend.all_special_ids)):
            raise InputError(f"'{files.name}' has no tokenizer files. {WAY_OUT}")
        self._labels: dict[int, str] = {}
        self._turn, self._settings = threading.Lock(), [object()]

    def follow_configuration(self, model: nn.Module) -> "Tokenizer":
        """The user may have changed it since the last call."""
        config, backend = transformers_config(model), self.backend
        settings = [getattr(config, name, None) for name in (*_POSITIONS, "pad_token_id")]
        if settings == self._settings:
            return self
        self.most = _positions(model, "encoder")
        self.limit = min(backend.model_max_length, self.most)
        self.decoder_limit = min(backend.model_max_length, _positions(model, "decoder"))
        ids = (backend.pad_token_id, getattr(config, "pad_token_id", None))
        self.pad_id = next((i for i in (*ids, backend.eos_token_id) if i is not None), 0)
        starts = (backend.bos_token_id, backend.eos_token_id, self.pad_id)
        self.lone_id = next(i for i in starts if i is not None)  # stands for an empty sentence
        self._settings = settings
        vars(self).pop("stated_limit", None)
        return self

    @cached_property
    def stated_limit(self) -> int:
        """The shorter one that a sentence-transformers folder may state."""
        file = self._files.find("sentence_bert_config.json")
        stated = file and json.loads(file.read_bytes()).get("max_seq_length")
        return int(min(stated, self.most) if stated else self.limit)

    def label(self, token: int) -> str:
        if token not in self._labels:
            self._labels[token] = self.backend.decode([token])
        return self._labels[token]

    def tokenize(self, limit: int, **texts_and_options: Any) -> Any:
        options = {"return_attention_mask": False, "truncation": True, "max_length": limit}
        with self._turn:  # the tokenizer keeps the limit as its own state while it works
            return self.backend(**options, **texts_and_options)

    def encode(self, limit: int, **texts: Sequence[str]) -> tuple[dict[str, list[Any]], int]:
        """Each row's ids, and for pairs their types; and how many rows were cut to the limit."""
        # One token of room shows which rows are too long without encoding all of them.
        encoded = dict(self.tokenize(limit + 1, **texts))
        too_long = [row for row, ids in enumerate(encoded["input_ids"]) if len(ids) > limit]
        for row in too_long:
            again = self.tokenize(limit, **{name: [own[row]] for name, own in texts.items()})
            for name, rows in encoded.items():
                rows[row] = again[name][0]
        found = {"input_ids": [ids or [self.lone_id] for ids in encoded["input_ids"]]}
        if "text_pair" in texts and "token_type_ids" in encoded:
            found["token_type_ids"] = [types or [0] for types in encoded["token_type_ids"]]
        return found, len(too_long)


_known: "weakref.WeakKeyDictionary[nn.Module, Tokenizer]" = weakref.WeakKeyDictionary()


def tokenizer_of(model: nn.Module) -> Tokenizer:
    """The model's own, or that of the pretrained text model inside it."""
    for module in unwrap(model).modules():
        takes_ids = getattr(module, "main_input_name", None) == "input_ids"
        files = ModelFiles.of(module) if takes_ids or module is unwrap(model) else None
        if files is not None:
            if module not in _known:
                _known[module] = Tokenizer(files)
            return _known[module].follow_configuration(module)
    raise InputError(
        f"{type_name(model)} has no tokenizer; a text model from load_model() does. {WAY_OUT}"
    )
