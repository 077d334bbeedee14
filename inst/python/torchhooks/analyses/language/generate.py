"""`generate_text`: the model's own generation, with each step's layout made known to its hooks."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...hub.files import quiet_transformers
from ...hub.spans import Encoded, decoded_row, token_columns
from ...hub.tokenizer import Tokenizer, tokenizer_of
from ...inputs.batch import Batch
from ...inputs.chats import Chats, as_chat
from ...inputs.choose import source_for
from ...inputs.source import Source
from ...inputs.text import is_encoder_decoder, made_up_texts
from ...inspection.carried_state import is_read
from ...inspection.dry_run import attempt
from ...inspection.facts import remembered
from ...modules.call_stack import CallArguments
from ...modules.copies import ModelCopy
from ...modules.guard import one_pass
from ...modules.models import hookable_module, type_name, unwrap
from ...run.loop import Job, Loop
from ...utils.errors import ArgumentError, InputError, ModelError, check_count, warn
from ...utils.interrupts import interruptible
from ...utils.random_state import seed_device
from ...utils.rows import Rows
from ...utils.tensors import agree
from ...utils.types import Input, Model
from ...values.layout import Layout
from ...values.results import Table
from ...values.tokens import TokenColumns
from .generation_options import counts_padding, for_hooks, needs_single_rows, options_for
from .generation_steps import Steps


def _padded_left(inputs: dict[str, Any]) -> dict[str, Any]:
    """Move each row's padding to its start, so that new tokens follow the real ones."""
    if "attention_mask" not in inputs:
        return inputs
    order = inputs["attention_mask"].argsort(dim=1, stable=True)
    return {name: tensor.gather(1, order) for name, tensor in inputs.items()}


@interruptible
def _generate(model: Any, inputs: dict[str, Any], options: dict[str, Any]) -> Any:
    with quiet_transformers():
        try:
            return model.generate(**inputs, **options)
        except (ValueError, TypeError) as error:
            if "model_kwargs" not in str(error):
                raise
            raise ArgumentError(f"generate() does not take these options. {error}") from error


@remembered(by_weights=True)
def _generates_with_padding(layout: Layout, use_cache: bool) -> bool | None:
    """Return whether a short prompt beside a long one gets the logits that it gets alone."""
    options = {"max_new_tokens": 2, "min_new_tokens": 2, "do_sample": False, "num_beams": 1}
    options |= {"use_cache": use_cache, "num_return_sequences": 1}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    real = layout.kwargs["attention_mask"][-1].bool()
    alone = {name: tensor[-1:, real] for name, tensor in layout.kwargs.items()}

    def logits(inputs: dict[str, Any], copy: ModelCopy) -> Tensor:
        return torch.stack(_generate(copy.model, inputs, options).logits)[:, -1]

    unpadded, padded = (
        attempt(layout.model, partial(logits, prompts)) for prompts in (alone, layout.kwargs)
    )
    return None if unpadded is None else padded is not None and agree(unpadded, padded)


class _GeneratedTokens:
    """Each row's prompt and new tokens, as far as they entered the model."""

    def __init__(self, tokenizer: Tokenizer, longest: int) -> None:
        self._tokenizer, self.longest = tokenizer, longest
        self.ids: dict[int, list[int]] = {}

    def _encoded(self, rows: Rows) -> list[Encoded]:
        return [decoded_row(self._tokenizer, self.ids[row]) for row in rows]

    def token_columns(self, rows: Rows) -> TokenColumns:
        return token_columns(self._tokenizer, rows, self._encoded, of_output=True)


class _Generating(Job):
    """The job that generates each row's new text, which it collects in `texts`."""

    keeps_rows = False

    def __init__(self, source: Source, tokenizer: Tokenizer, options: dict[str, Any]) -> None:
        self._source, self._tokenizer, self._options = source, tokenizer, options
        self._model: Any = unwrap(source.model)
        self._continues = source.text is not None and not is_encoder_decoder(self._model)
        config: Any = self._model.generation_config
        if getattr(options.get("generation_config"), "eos_token_id", None) is not None:
            config = options["generation_config"]
        ends = options.get("eos_token_id", config.eos_token_id)
        self._ends = set(ends) if isinstance(ends, list | tuple) else {ends}
        if not (self._continues or is_encoder_decoder(self._model)):  # as BLIP ends a caption
            self._ends.add(tokenizer.backend.sep_token_id)
        self._tokens = _GeneratedTokens(tokenizer, source.texts.longest if source.texts else 0)
        self._labels = replace(source.labels, texts=self._tokens)
        self.texts: dict[int, str] = {}

    def _inputs(self, source: Source, rows: Rows) -> dict[str, Any]:
        args, inputs = source.arguments(rows)
        inputs = dict(zip([self._model.main_input_name], args, strict=False)) | inputs
        return _padded_left(inputs) if self._continues else inputs

    def _can_pad(self) -> bool:
        if not (self._source.text and self._source.text.takes_mask):
            return False
        inputs = self._inputs(made_up_texts(self._model, self._tokenizer), range(2))
        layout = Layout(CallArguments(self._model, (), inputs))
        return bool(_generates_with_padding(layout, self._options["use_cache"]))

    def _groups(self, batch: Batch, loop: Loop) -> Iterable[Rows]:
        """Split a batch into groups of rows that can be generated together."""
        text, rows = self._source.text, batch.rows
        singly = [[row] for row in rows]
        if needs_single_rows(self._model, self._options) or loop.splits(batch):
            return singly
        if text is None or len({text.lengths(row) for row in rows}) == 1:
            return [rows]
        has_decoder_texts = len(text.lengths(rows[0])) > 1  # which would go on after their padding
        if has_decoder_texts or counts_padding(self._model, self._options):
            minds_order = any(watcher._minds_batches for watcher in loop.watchers)
            return singly if minds_order else text.by_length(rows, None, padded=False)
        return [rows] if self._can_pad() else singly

    def step(self, batch: Batch, loop: Loop) -> None:
        for rows in self._groups(batch, loop):
            self._run(rows, loop, batch.layout)

    def _run(self, rows: Rows, loop: Loop, layout: Layout) -> None:
        inputs, options = self._inputs(self._source, rows), self._options
        options = for_hooks(self._model, options) if loop.watchers else options
        if options["num_beams"] > 1 and any(w._kind == "recorder" for w in loop.watchers):
            raise ArgumentError(
                "Beam search tries several texts for each row, so a Recorder cannot follow it. "
                "Generate first, and extract from the finished texts."
            )
        continues = "input_ids" in inputs and not is_encoder_decoder(self._model)
        prompts = inputs["input_ids"] if continues else None
        mask = inputs.get("attention_mask") if continues else None
        steps = Steps(rows, prompts, None if mask is None else mask.sum(1).tolist())
        counts = None

        def end(counts: list[int] | None = None) -> None:
            for watcher in loop.watchers:
                watcher._end_generation(counts)

        try:
            announced = steps.announced(self._model, self._source.labels, self._labels, end)
            with announced, one_pass(self._source.model, partial(is_read, layout)):
                sequences = _generate(self._model, inputs, options).tolist()
            if steps.gave_nan:
                warn("not_finite", "The model's scores are NaN, so the new text means nothing.")
            entered = steps.texts(self._ends)
            counts = [count for _, count in entered] or None
        finally:
            end(counts)
        for place, row in enumerate(rows):
            prompt = [] if prompts is None else prompts[place].tolist()
            if "decoder_input_ids" in inputs:
                prompt = sequences[place][: steps.prompt_width]
            kept_prompt = sequences[place][: len(prompt)] == prompt  # BLIP rewrites its prompt
            new = sequences[place][len(prompt) if kept_prompt else steps.prompt_width :]
            # A decoder may also begin with its end token.
            ends = (n for n, token in enumerate(new) if token in self._ends and (n or prompt))
            prompt = prompt if mask is None else prompt[-int(mask[place].sum()) :]
            new = new[: next(ends, len(new))]
            self.texts[row] = self._decoded(prompt, new)
            is_followed = entered and options["num_beams"] == 1
            self._tokens.ids[row] = entered[place][0] if is_followed else prompt + new

    def _decoded(self, prompt: list[int], new: list[int]) -> str:
        """Decode the new tokens after their prompt, since a tokenizer may drop a first space."""
        decode = self._tokenizer.backend.decode
        with quiet_transformers():
            start, whole, alone = (
                decode(ids, skip_special_tokens=True) for ids in (prompt, prompt + new, new)
            )
        return str(whole.removeprefix(start) if whole.startswith(start) else alone)


def generate_text(
    model: Model,
    x: Input,
    max_tokens: int = 20,
    temperature: float = 0,
    chat: bool = False,
    batch_size: int = 32,
    progress: bool = False,
    row_names: list[str] | None = None,
    **options: Any,
) -> Table[str]:
    """Continue each prompt, or have an encoder-decoder answer it, by the model's own `generate`.

    Hooks, recorders and edits apply. An edit's `positions` count through the whole text, and
    negative ones back from the end of the prompt.

    Args:
        model: A transformers model that can generate.
        x: Prompts, or another input that the model takes, such as sounds for Whisper.
        max_tokens: The most new tokens for each row.
        temperature: At 0 the likeliest token is taken, unless the options say otherwise. Above 0,
            tokens are sampled, which `set_seed` makes repeatable.
        chat: Whether each prompt is a user's message, to be put into the model's chat template.
            For a system prompt or several turns, give `as_chat` as `x`.
        batch_size: The most rows to generate together.
        progress: Whether to show a progress bar.
        row_names: A name for each row. By default, those that `x` carries, if any.
        **options: Options for transformers' `generate`, such as `top_p=0.9` or `num_beams=4`.

    Returns:
        A table with the new text of each row, without its prompt.

    >>> len(generate_text(gpt2, ["I think that", "The weather"], max_tokens=3))
    2
    """
    module = hookable_module(model)
    if not getattr(unwrap(module), "can_generate", lambda: False)():
        raise ModelError(f"{type_name(module)} cannot generate. Load a model with a language head.")
    tokenizer = tokenizer_of(module)
    settings = options_for(tokenizer, max_tokens, temperature, options)
    x = as_chat(x) if chat and not isinstance(x, Chats) else x
    if isinstance(x, Chats) and any(turns[-1]["role"] == "assistant" for turns in x.items):
        raise InputError("A chat that ends with the assistant's turn leaves nothing to answer.")
    source = source_for(model, x, row_names)
    longest = max(map(source.text.length, source.all_rows())) if source.text else 0
    name = "max_new_tokens" if "max_new_tokens" in options else "max_tokens"
    wanted = settings["max_new_tokens"]
    if not is_encoder_decoder(module) and longest + wanted - 1 > tokenizer.most:
        raise InputError(
            f"The model has {tokenizer.most} positions, and a prompt has {longest} tokens, which "
            f"leaves no room for {wanted} more (`{name}`)."
        )
    job = _Generating(source, tokenizer, settings)
    # The loop restores the random state, so the draw that moves it on is made here.
    seed = int(torch.randint(2**62, ())) if settings["do_sample"] else None
    with Loop(source, check_count(batch_size, "batch_size")) as loop:
        if seed is not None:
            seed_device(source.placement.device, seed)
        loop.run(job, progress=progress)
    return Table((job.texts[row] for row in source.all_rows()), str, row_names=source.names)
