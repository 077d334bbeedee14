"""Tokenizing texts as a model's own tokenizer does, within the model's limit."""

import json
import threading
import weakref
from collections.abc import Callable, Sequence
from functools import cache, cached_property
from typing import Any

from torch import nn

from ..modules.models import as_module, type_name, unwrap
from ..utils.errors import InputError
from ..utils.packages import require
from ..utils.types import Model
from .config import main_input, transformers_config
from .files import WAY_OUT, ModelFiles

NO_LIMIT = 1_000_000  # tokenizers report a missing limit as a huge number
_POSITION_SETTINGS = ("max_position_embeddings", "max_target_positions", "max_seq_len")
_SENTENCE_SETTINGS = "sentence_bert_config.json"
UNCUT = 2**31 - 1  # a limit that no text reaches
WORD_START = "\u2581"  # as SentencePiece spells the space before a word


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
        label: A function that returns the text of one token id of the input.
        output_label: The same for a predicted id, as a decoder may have its own vocabulary.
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
        self.label: Callable[[int], str] = cache(lambda token: self.decoded([token]))
        self.output_label: Callable[[int], str] = cache(lambda token: backend.decode([token]))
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

    @cached_property
    def _input_pieces(self) -> dict[int, str] | None:
        """Return the input's vocabulary if the decoder has another, which `decode` would use."""
        backend = self.backend
        if not hasattr(backend, "get_tgt_vocab"):
            return None
        pieces = {token: piece for piece, token in backend.get_src_vocab().items()}
        is_shared = backend.convert_ids_to_tokens(list(pieces)) == list(pieces.values())
        return None if is_shared else pieces

    def decoded(self, ids: Sequence[int], of_output: bool = False) -> str:
        """Return the text of some ids of the input, or of predicted ones."""
        if of_output or self._input_pieces is None:
            return str(self.backend.decode(ids))
        pieces = "".join(self._input_pieces[token] for token in ids)
        return pieces.replace(WORD_START, " ").replace("</w>", " ").strip()

    def output_ids(self, text: str) -> list[int]:
        """Return the tokens by which the model would predict a text, without special ones."""
        side = "text_target" if hasattr(self.backend, "get_tgt_vocab") else "text"
        ids: list[int] = self.tokenize(UNCUT, add_special_tokens=False, **{side: text})["input_ids"]
        pieces = self.backend.convert_ids_to_tokens(ids[:2])
        # SentencePiece puts a space before any text, even one that has its own.
        has_two_spaces = len(ids) > 1 and pieces[0] == pieces[1][:1] == WORD_START
        return ids[1:] if has_two_spaces else ids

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


def tokenizer_if_any(model: Model) -> Tokenizer | None:
    """Return the tokenizer of a module or a Learner, or None if it has none."""
    try:
        return tokenizer_of(as_module(model))
    except InputError:
        return None
