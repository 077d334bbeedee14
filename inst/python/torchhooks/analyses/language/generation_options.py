"""The options that `generate_text` hands to transformers, and which of them padding would upset."""

from typing import Any

import numpy as np

from ...hub.tokenizer import Tokenizer
from ...modules.call_stack import forward_parameters
from ...run.passes import is_watched
from ...utils.errors import ArgumentError, check_count, warn
from ...utils.types import ArrayLike

_REFUSED = {"num_return_sequences", "return_dict_in_generate", "trust_remote_code"}
_ID_LISTS = ("suppress_tokens", "begin_suppress_tokens")
_WORD_LISTS = ("bad_words_ids", "force_words_ids")
# These make the rows of a batch wait for each other, or take only one.
_FOR_ONE_ROW = ("prompt_lookup_num_tokens", "assistant_model", "stop_strings", "stopping_criteria")
# Any other option may count the prompt's padding, as `min_length` and `repetition_penalty` do.
_BLIND_TO_PADDING = {
    *("max_new_tokens", "min_new_tokens", "max_length", "use_cache"),
    *("do_sample", "temperature", "top_k", "top_p", "min_p", "typical_p", "suppress_tokens"),
    *("num_beams", "num_return_sequences", "early_stopping", "length_penalty"),
    *("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id"),
    *("transformers_version", "_from_model_config", "output_attentions", "output_hidden_states"),
}


def _ids(tokens: ArrayLike, name: str) -> list[int]:
    return [check_count(token, name, 0) for token in np.ravel(tokens).tolist()]


def options_for(
    tokenizer: Tokenizer, max_tokens: int, temperature: float, user_options: dict[str, Any]
) -> dict[str, Any]:
    """Check the user's options, and return all that go to `generate`.

    They always state the number of beams: a model's own configuration may ask for beams, which only
    the user is to choose.
    """
    if not isinstance(temperature, int | float) or not temperature >= 0:
        raise ArgumentError(f"`temperature` must be a number of at least 0, not {temperature!r}.")
    if user_options.keys() & _REFUSED:
        raise ArgumentError("generate_text() gives one text for each row. Repeat a row for more.")
    if user_options.get("max_length") is not None:
        warn("options", "`max_length` is ignored. Set the number of new tokens with `max_tokens`.")
    options: dict[str, Any] = {
        "max_new_tokens": check_count(max_tokens, "max_tokens"),
        "use_cache": True,
    }
    options |= {"num_beams": 1, "num_return_sequences": 1}
    options |= {"do_sample": temperature > 0} | user_options
    options |= {"temperature": float(temperature)} if temperature else {}
    options |= {"tokenizer": tokenizer.backend} if "stop_strings" in user_options else {}
    for name, value in user_options.items():
        if value is not None and name in (*_ID_LISTS, "eos_token_id"):
            options[name] = _ids(value, name)
        elif value is not None and name in _WORD_LISTS:
            words = value if np.iterable(value) else [value]
            options[name] = [_ids(word, name) for word in words]
        elif name == "sequence_bias" and isinstance(value, list | tuple):
            options[name] = [[_ids(tokens, name), float(bias)] for tokens, bias in value]
    options["max_new_tokens"] = check_count(options["max_new_tokens"], "max_new_tokens")
    return options


def _in_force(model: Any, options: dict[str, Any]) -> set[str]:
    """Return the names of the options that are set, here or in the model's configuration."""
    settings = model.generation_config.to_diff_dict() | options
    return {name for name, value in settings.items() if value is not None}


def for_hooks(model: Any, options: dict[str, Any]) -> dict[str, Any]:
    """Return options under which hooks can follow each pass. They change no text."""
    head = model.get_output_embeddings()
    if "logits_to_keep" in forward_parameters(model) and (head is None or is_watched(model, head)):
        options = {"logits_to_keep": 0} | options  # so that the head has the prompt too
    cache = options.get("cache_implementation", model.generation_config.cache_implementation)
    if cache not in (None, "quantized"):  # a cache of fixed size hides which tokens are real
        options = options | {"cache_implementation": "dynamic"}
    return options


def needs_single_rows(model: Any, options: dict[str, Any]) -> bool:
    return not _in_force(model, options).isdisjoint(_FOR_ONE_ROW)


def counts_padding(model: Any, options: dict[str, Any]) -> bool:
    """Return whether these options, or the model's own, might take padding for part of a prompt."""
    if model.config.is_encoder_decoder:  # whose padding is the encoder's
        return any(name.startswith("encoder_") for name in _in_force(model, options))
    return not _in_force(model, options) <= _BLIND_TO_PADDING
