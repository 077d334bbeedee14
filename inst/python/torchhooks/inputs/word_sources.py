"""The sources that serve words and chats as whole texts."""

from collections.abc import Sequence

from torch import nn

from ..hub.spans import NOWHERE, Encoded, token_columns
from ..hub.tokenizer import Tokenizer, tokenizer_of
from ..inspection.causality import causality
from ..modules.models import type_name
from ..utils.errors import InputError, ModelError, counted, position, warn
from ..utils.random_state import kept_random_state
from ..utils.rows import Rows
from ..values.call_cache import one_call
from ..values.tokens import TokenColumns
from .chats import Chats, encoded_chats
from .described import Texts
from .text import IdSource, TextSource, is_encoder_decoder, made_up_texts
from .tokenized import Tokenized, mention_second_starts, tokenized_words, with_start_token
from .words import Words

AnyTexts = Texts | Words | Chats


class EncodedTexts:
    """Texts that are tokenized already, from which a result builds its token table."""

    def __init__(self, tokenizer: Tokenizer, rows: Sequence[Encoded]) -> None:
        self._tokenizer, self._rows = tokenizer, rows
        self.longest = max(len(row.ids) for row in rows)

    def token_columns(self, rows: Rows) -> TokenColumns:
        return token_columns(self._tokenizer, rows, lambda some: [self._rows[n] for n in some])

    def text_of(self, row: int) -> str:
        return self._rows[row].text


class _EncodedSource(IdSource):
    """A source of such texts. `how` says in words how they were made."""

    def __init__(
        self, model: nn.Module, rows: Sequence[Encoded], names: list[str] | None, how: list[str]
    ) -> None:
        super().__init__(model, [row.ids for row in rows])
        self.names, self.texts, self._how = names, EncodedTexts(self._tokenizer, rows), how

    def steps(self) -> list[str]:
        return [*self._how, "Pad on the right to the longest of a batch."]


def is_causal(model: nn.Module) -> bool:
    """Return whether the part of a model that reads the text sees only the earlier tokens."""
    if is_encoder_decoder(model):
        return False
    with kept_random_state(), one_call():
        fact = causality(made_up_texts(model, tokenizer_of(model)).take(range(2)).layout)
    if fact.value is None:
        raise ModelError(
            f"No dry run could show whether {type_name(model)} is causal, which decides how its "
            "words are read. State the fact 'causal'; see model_facts()."
        )
    return fact.value


def started_words(model: nn.Module, words: Words) -> list[tuple[Tokenized, list[int]]]:
    """Return each text with the rows of its words, and with a start token if it is to have one."""
    tokenizer = tokenizer_of(model)
    texts = tokenized_words(tokenizer, words)
    has_start = any(text.before for text, _ in texts if text.ids)
    if has_start != words.start_token and is_causal(model):
        started = with_start_token(model, tokenizer, [text for text, _ in texts], words.start_token)
        texts = [(text, rows) for text, (_, rows) in zip(started, texts, strict=True)]
    mention_second_starts(tokenizer, [text.before + text.ids[:1] for text, _ in texts])
    return texts


def encoded_words(words: Words, number: int, text: Tokenized, rows: list[int]) -> Encoded:
    """Return one of the texts, with each token's word as its row in the user's table."""
    ahead, behind = len(text.before), len(text.after)
    name = words.text_names[number] if words.text_names else str(position(number))
    return Encoded(
        text.text,
        text.before + text.ids + text.after,
        [NOWHERE] * ahead + text.spans + [NOWHERE] * behind,
        words=[-1] * ahead + [rows[word] for word in text.word_of] + [-1] * behind,
        marks={"text_id": [name] * text.length},
    )


def _of_words(model: nn.Module, words: Words) -> TextSource:
    tokenizer, texts = tokenizer_of(model), started_words(model, words)
    if words.context and any(len(text.ids) > words.context for text, _ in texts):
        raise InputError(
            "A `context` needs a pass for each token, which only surprisal() and "
            "extract_activations() with a pool by word make. Leave it out of as_words()."
        )
    limit, encoded = tokenizer.stated_limit, []
    for number, (text, rows) in enumerate(texts):
        kept = slice(limit - len(text.before) - len(text.after))
        cut = text._replace(ids=text.ids[kept], spans=text.spans[kept], word_of=text.word_of[kept])
        encoded.append(encoded_words(words, number, cut, rows))
    if too_long := sum(text.length > limit for text, _ in texts):
        warn(
            "truncated",
            f"{too_long} of {len(texts)} texts had more than the model's {limit} tokens and were "
            "truncated. Results by word take texts of any length.",
        )
    special = [tokenizer.label(id) for text, _ in texts[:1] for id in text.before + text.after]
    how = [
        f"Join {counted(len(words), 'word')} into {counted(len(texts), 'text')}.",
        f"Split them into tokens with {type(tokenizer.backend).__name__}"
        + (f", and add {' and '.join(special)}." if special else "."),
        f"Cut to at most {limit} tokens.",
    ]
    return _EncodedSource(model, encoded, words.text_names, how)


def _of_chats(model: nn.Module, chats: Chats) -> TextSource:
    tokenizer, encoded = tokenizer_of(model), [chat for chat, _ in encoded_chats(model, chats)]
    if chats.has_replies and is_encoder_decoder(model):
        raise InputError("An encoder-decoder's reply is the `decoder` text of as_texts().")
    for row, chat in enumerate(encoded):
        if len(chat.ids) > tokenizer.most:  # cutting it would break the template
            raise InputError(
                f"Chat {position(row)} has {len(chat.ids)} tokens, but the model takes at most "
                f"{tokenizer.most}. Leave out some of its turns."
            )
    how = [
        f"Put {counted(len(chats), 'chat')} into the model's chat template.",
        f"Split them into tokens with {type(tokenizer.backend).__name__}, and add no others.",
    ]
    return _EncodedSource(model, encoded, chats.names, how)


def text_source(model: nn.Module, x: AnyTexts, to_decoder: bool = False) -> TextSource:
    """Return the source of any kind of texts. With `to_decoder`, they are the decoder's."""
    if isinstance(x, Texts):
        return TextSource(model, x, to_decoder)
    if isinstance(x, Words):
        return TextSource(model, x.as_texts(), True) if to_decoder else _of_words(model, x)
    if to_decoder:
        raise InputError("Beside a sound or a picture, texts are the decoder's, and no chats.")
    return _of_chats(model, x)
