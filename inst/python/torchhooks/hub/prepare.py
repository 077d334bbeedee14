"""Preparing images and sentences as a model's own configuration says."""

import threading
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..core.errors import InputError, require, warn
from ..core.models import type_name, unwrap
from .load import (
    configured_image_size,
    download_bars,
    quiet_transformers,
    timm_config,
    transformers_config,
)

_NO_LIMIT = 1_000_000  # tokenizers report a missing limit as a huge number
_WAY_OUT = "Prepare the input yourself and pass arrays, tensors or a data loader."


class TimmImages:
    def __init__(self, model: nn.Module) -> None:
        data = require("timm.data")
        config = data.resolve_model_data_config(model)
        first = next((m for m in model.modules() if isinstance(m, nn.Conv2d)), None)
        self.grey = first is not None and first.in_channels == 1
        self.mean, self.std = config["mean"], config["std"]
        if self.grey and len(self.mean) == 3:
            self.mean, self.std = (sum(self.mean) / 3,), (sum(self.std) / 3,)
        size = (len(self.mean), *(configured_image_size(model, False) or ()))
        config.update(mean=self.mean, std=self.std, input_size=size)
        self._transform = data.create_transform(**config, is_training=False)

    def __call__(self, images: Sequence[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return (torch.stack([self._transform(image) for image in images]),), {}


class TransformersImages:
    def __init__(self, model: nn.Module) -> None:
        require("torchvision", "torchvision", "pillow")
        self._processor = _from_pretrained("AutoImageProcessor", model)
        self.grey = getattr(transformers_config(model), "num_channels", 3) == 1
        normalises = getattr(self._processor, "do_normalize", False)
        self.mean = self._processor.image_mean if normalises else (0.0,)
        self.std = self._processor.image_std if normalises else (1.0,)

    def __call__(self, images: Sequence[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return (), dict(self._processor(images=list(images), return_tensors="pt"))


class Sentences:
    """Always pads on the right: left padding would shift a sentence's positions with its batch."""

    def __init__(self, model: nn.Module) -> None:
        self.tokenizer = tokenizer = _from_pretrained("AutoTokenizer", model)
        if len(tokenizer) <= len(set(tokenizer.all_special_ids)):
            raise InputError(f"'{tokenizer.name_or_path}' has no tokenizer files. {_WAY_OUT}")
        config = transformers_config(model)
        of_text = getattr(config, "text_config", None) or config  # not of a sound's or a picture's
        positions = getattr(of_text, "max_position_embeddings", None) or _NO_LIMIT
        self.limit = min(tokenizer.model_max_length, positions if positions > 0 else _NO_LIMIT)
        ids = (
            tokenizer.pad_token_id,
            config.pad_token_id if hasattr(config, "pad_token_id") else None,
        )
        self._pad_id = next((i for i in (*ids, tokenizer.eos_token_id) if i is not None), 0)
        starts = (tokenizer.bos_token_id, tokenizer.eos_token_id, self._pad_id)
        self.lone_id = next(i for i in starts if i is not None)  # stands for an empty sentence
        self._labels: dict[int, str] = {}
        self._turn = threading.Lock()

    def label(self, token: int) -> str:
        if token not in self._labels:
            self._labels[token] = self.tokenizer.decode([token])
        return self._labels[token]

    def encode(self, sentences: Sequence[str]) -> tuple[list[list[int]], int]:
        """Each sentence's token ids, and how many sentences were cut to the model's limit."""
        # One token of room shows which sentences are too long without encoding all of them.
        encoded = self._ids(sentences, self.limit + 1)
        too_long = [i for i, ids in enumerate(encoded) if len(ids) > self.limit]
        for i in too_long:
            encoded[i] = self._ids([sentences[i]], self.limit)[0]
        return [ids or [self.lone_id] for ids in encoded], len(too_long)

    def tokenize(self, sentences: Sequence[str], limit: int, **more: bool) -> Any:
        options = {"return_attention_mask": False, "return_token_type_ids": False, **more}
        with self._turn:  # the tokenizer keeps the limit as its own state while it works
            return self.tokenizer(list(sentences), truncation=True, max_length=limit, **options)

    def _ids(self, sentences: Sequence[str], limit: int) -> list[list[int]]:
        return list(self.tokenize(sentences, limit)["input_ids"])

    def warn_truncated(self, count: int, total: int) -> None:
        if count:
            warn(
                "truncated",
                f"{count} of {total} sentences had more than the model's {self.limit} tokens "
                "and were truncated.",
            )

    def pad(self, encoded: Sequence[Sequence[int]]) -> dict[str, Tensor]:
        lengths = torch.tensor([len(ids) for ids in encoded])
        rows = [torch.as_tensor(ids, dtype=torch.int64) for ids in encoded]
        ids = nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=self._pad_id)
        mask = (torch.arange(ids.shape[1]) < lengths[:, None]).long()
        return {"input_ids": ids, "attention_mask": mask}


Preparer = TimmImages | TransformersImages | Sentences

_preparers: "weakref.WeakKeyDictionary[nn.Module, Preparer]" = weakref.WeakKeyDictionary()


def _from_pretrained(kind: str, model: nn.Module) -> Any:
    config = transformers_config(model)
    options = {"trust_remote_code": False, "revision": getattr(config, "_commit_hash", None)}
    with quiet_transformers() as transformers, download_bars(False):
        try:
            return getattr(transformers, kind).from_pretrained(config.name_or_path, **options)
        except (OSError, ValueError, TypeError) as error:
            raise InputError(
                f"Could not load the preprocessing of '{config.name_or_path}'. {_WAY_OUT} ({error})"
            ) from error


def _choose(model: nn.Module) -> Preparer:
    if timm_config(model):
        return TimmImages(model)
    config = transformers_config(model)
    takes = getattr(model, "main_input_name", None) if config and config.name_or_path else None
    if takes == "pixel_values":
        return TransformersImages(model)
    if takes == "input_ids":
        return Sentences(model)
    raise InputError(
        f"{type_name(model)} does not say how to prepare image files or sentences; pretrained "
        f"vision and text models from load_model() do. {_WAY_OUT}"
    )


def preparer_of(model: nn.Module) -> Preparer:
    model = unwrap(model)
    if model not in _preparers:
        _preparers[model] = _choose(model)
    return _preparers[model]
