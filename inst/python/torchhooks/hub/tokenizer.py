"""Tokenizing texts as a model's own tokenizer does, within the model's limit."""

import json
import threading
import weakref
from collections.abc import Callable, Sequence
from functools import cache, cached_property
from typing import Any

from torch import nn

from ..modules.models import type_name, unwrap
from ..utils.errors import InputError
from .config import transformers_config
from .files import WAY_OUT, ModelFiles

NO_LIMIT = 1_000_000  # tokenizers report a missing limit as a huge number
_POSITION_SETTINGS = ("max_position_embeddings", "max_target_positions", "max_seq_len")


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


class Tokenizer:
    """A wrapper of a model's transformers tokenizer that knows the model's limits and padding.

    The attributes other than `backend` and `label` are set by `follow_configuration`.

    Attributes:
        backend: The tokenizer that transformers loaded.
        label: A function that returns the text of one token id.
        limit: The number of tokens that the model was made for.
        most: The number of tokens that it has positions for, which may be more.
        decoder_limit: The same as `limit`, for the decoder.
        pad_id: The id to pad with.
        lone_id: The id that stands for a text without any tokens.
    """

    def __init__(self, files: ModelFiles) -> None:
        self._files = files
        self.backend = backend = files.preprocessing("AutoTokenizer")
        if len(backend) <= len(set(backend.all_special_ids)):
            raise InputError(f"'{files.name}' has no tokenizer files. {WAY_OUT}")
        self.label: Callable[[int], str] = cache(lambda token: backend.decode([token]))
        self._lock = threading.Lock()
        self._settings = [object()]  # equal to no real settings, so that the first ones are read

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
        vars(self).pop("stated_limit", None)
        return self

    @cached_property
    def stated_limit(self) -> int:
        """Return the limit that a sentence-transformers folder states, or else `limit`."""
        file = self._files.find("sentence_bert_config.json")
        stated = json.loads(file.read_bytes()).get("max_seq_length") if file else None
        return int(min(stated, self.most) if stated else self.limit)

    def tokenize(self, limit: int, **texts_and_options: Any) -> Any:
        """Call the backend, and cut each text to `limit` tokens."""
        options = {"return_attention_mask": False, "truncation": True, "max_length": limit}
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
        takes_ids = getattr(module, "main_input_name", None) == "input_ids"
        files = ModelFiles.of(module) if takes_ids or module is unwrap(model) else None
        if files is not None:
            if module not in _tokenizers:
                _tokenizers[module] = Tokenizer(files)
            return _tokenizers[module].follow_configuration(module)
    raise InputError(
        f"{type_name(model)} has no tokenizer; a text model from load_model() does. {WAY_OUT}"
    )
