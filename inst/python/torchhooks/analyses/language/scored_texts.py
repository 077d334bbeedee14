"""The texts that `surprisal` scores, from any of the forms that its `x` may have."""

from collections.abc import Mapping
from typing import NamedTuple

from torch import nn

from ...hub.tokenizer import UNCUT, Tokenizer
from ...inputs.chats import Chats
from ...inputs.combined import is_combined
from ...inputs.described import Texts, as_strings, as_texts, matched_by_name, names_of_rows
from ...inputs.tokenized import (
    Tokenized,
    mention_second_starts,
    tokenized_chats,
    tokenized_texts,
    tokenized_words,
    with_start_token,
)
from ...inputs.words import Words, joined_words
from ...utils.errors import InputError, ModelError, position
from ...utils.types import Input


class Listed(NamedTuple):
    """One word of the user's, which has a line in the result even if it is missing."""

    row: int  # of its text
    position: int
    text: str | None
    number: int | None  # among the text's words that are not missing


class ScoredTexts(NamedTuple):
    """The tokenized texts and their names, with the user's own words if there are any."""

    texts: list[Tokenized]
    names: list[str] | None
    words: list[Listed] | None = None

    def started(self, model: nn.Module, tokenizer: Tokenizer, start_token: bool) -> "ScoredTexts":
        """Give each text of a causal model a start token, or none."""
        texts = with_start_token(model, tokenizer, self.texts, start_token)
        mention_second_starts(tokenizer, [text.before + text.ids[:1] for text in texts])
        return self._replace(texts=texts)


def _listed(words: list[str | None], text_of: list[int]) -> list[Listed]:
    counts: dict[int, tuple[int, int]] = {}  # each text's words so far, and those not missing
    listed = []
    for word, row in zip(words, text_of, strict=True):
        place, number = counts.get(row, (0, 0))
        listed.append(Listed(row, place, word, number if word else None))
        counts[row] = place + 1, number + bool(word)
    return listed


def _of_lists(tokenizer: Tokenizer, x: Input) -> ScoredTexts:
    """Read a list with the words of each text, which are stripped and joined by spaces."""
    lists = [as_strings(item) for item in x] if isinstance(x, list | tuple) else []
    if not lists or None in lists:
        which = f"; item {position(lists.index(None))} is neither" if lists else ""
        raise InputError(f"`x` must be texts, or a list with the words of each text{which}.")
    stripped = [[word.strip() for word in words or ()] for words in lists]
    joined = [joined_words(words, [*range(len(words))], [True] * len(words)) for words in stripped]
    words = [word for words in stripped for word in words]
    text_of = [row for row, words in enumerate(stripped) for _ in words]
    return ScoredTexts(list(tokenized_texts(tokenizer, joined)), None, _listed(words, text_of))


def _of_words(tokenizer: Tokenizer, words: Words, of_output: bool = False) -> ScoredTexts:
    texts = [text for text, _ in tokenized_words(tokenizer, words, of_output)]
    return ScoredTexts(texts, words.text_names, _listed(words.items, words.text_of))


def scored_texts(model: nn.Module, tokenizer: Tokenizer, x: Input) -> ScoredTexts:
    """Return the texts for a causal or masked model."""
    if isinstance(x, Words):
        return _of_words(tokenizer, x)
    if isinstance(x, Chats):
        return ScoredTexts(list(tokenized_chats(model, tokenizer, x)), x.names)
    if isinstance(x, Texts):
        if x.pair or x.decoder or x.max_length:
            raise InputError("Surprisal is of whole single texts, without pairs or a `max_length`.")
        return ScoredTexts(list(tokenized_texts(tokenizer, x.items)), x.names)
    if (texts := as_strings(x)) is not None:
        return ScoredTexts(list(tokenized_texts(tokenizer, texts)), names_of_rows(x))
    return _of_lists(tokenizer, x)


def _with_decoder_words(texts: Texts, words: Words) -> Texts:
    """Return the encoder's texts in the order of the words' texts, which go to the decoder."""
    decoder = words.as_texts()
    if texts.pair or texts.decoder or len(texts) not in (1, len(decoder)):
        raise InputError(f"The words make {len(decoder)} texts, and each needs one text as input.")
    mismatch = "The texts must have the names that `by` gives the words, or none."
    items = matched_by_name(texts.items, texts.names, decoder.names, mismatch)
    joined = as_texts(items, decoder=decoder.items, max_length=texts.max_length)
    joined.names = decoder.names
    return joined


def decoder_texts(tokenizer: Tokenizer, x: Input) -> tuple[Input, ScoredTexts]:
    """Return an encoder-decoder's whole input, and the texts that it is to produce."""
    members = list(x.values() if isinstance(x, Mapping) else x) if is_combined(x) else []
    given = next((member for member in members if isinstance(member, Texts | Words)), None)
    if list(map(type, members)) == [Texts, Words]:
        x, given = _with_decoder_words(*members), members[1]
    if isinstance(given, Words):
        scored = _of_words(tokenizer, given, of_output=True)
    elif texts := (given.decoder or given.items) if given else getattr(x, "decoder", None):
        scored = ScoredTexts(list(tokenized_texts(tokenizer, texts, of_output=True)), None)
    else:
        raise ModelError(
            "The surprisal of an encoder-decoder is that of its decoder's text. Give it as "
            "as_texts(x, decoder), or give a list of the encoder's input and as_words(). Beside "
            "sounds or pictures, as_texts() works too."
        )
    max_length = getattr(x if isinstance(x, Texts) else given, "max_length", None)
    limit = min(max_length or UNCUT, tokenizer.decoder_limit)
    for row, text in enumerate(scored.texts):
        if text.length > limit:
            raise InputError(
                f"The decoder's text in row {position(row)} has {text.length} tokens, but at most "
                f"{limit} can be scored."
            )
    return x, scored
