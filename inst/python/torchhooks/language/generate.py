"""`generate_text`: the model's own generation, with each step's layout made known to its hooks."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ..core.errors import ArgumentError, InputError, ModelError, check_count
from ..core.interrupts import interruptible
from ..core.models import hookable_module, type_name, unwrap
from ..core.stack import Given, current_pass, forward_parameters
from ..core.tensors import agree
from ..core.trial import attempt, findings
from ..hooks.lifetime import unobserved
from ..hub.files import quiet_transformers
from ..hub.sentences import Sentences, sentences_of
from ..inputs.batch import Batch, Source
from ..inputs.choose import source_for
from ..inputs.described import Texts, as_strings, names_of_rows
from ..inputs.text import IdSource, is_encoder_decoder
from ..record.recorder import Recorder
from ..run.loop import Job, Loop
from ..values.layout import Generation, Layout


class Generated(list[str]):
    row_names: list[str] | None = None


def _padded_left(inputs: dict[str, Any]) -> dict[str, Any]:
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


class _Generating(Job):
    keeps_rows = False

    def __init__(self, source: Source, sentences: Sentences, options: dict[str, Any]) -> None:
        self._source, self._sentences, self._options = source, sentences, options
        self._model: Any = unwrap(source.model)
        self._continues = not is_encoder_decoder(self._model)
        config: Any = self._model.generation_config
        ends = options.get("eos_token_id", config.eos_token_id)
        self._ends = set(ends) if isinstance(ends, list | tuple) else {ends}
        self.texts: dict[int, str] = {}

    def _inputs(self, rows: Any) -> dict[str, Any]:
        args, inputs = self._source.arguments(rows)
        inputs = dict(zip([self._model.main_input_name], args, strict=False)) | inputs
        return _padded_left(inputs) if self._continues and self._source.text else inputs

    def _can_pad(self) -> bool:
        """Whether a short prompt beside a long one gets the scores that it gets alone."""
        key = "generates with padding", repr(self._options)
        if key not in findings(self._model):
            one, other = (self._sentences.tokenizer.vocab_size // share for share in (2, 3))
            source = IdSource(self._model, [[one, other] * 3, [other, one]])
            options = self._options | {"max_new_tokens": 2, "min_new_tokens": 2, "do_sample": False}
            options |= {"output_scores": True, "return_dict_in_generate": True, "num_beams": 1}
            findings(self._model)[key] = False
            with unobserved(self._model, edits_too=True), attempt("padded generation"):
                given = (source.arguments(rows)[1] for rows in ([0, 1], [1]))
                turned = (_padded_left(own) if self._continues else own for own in given)
                scores = [
                    torch.stack(_generate(self._model, own, options).scores) for own in turned
                ]
                findings(self._model)[key] = agree(scores[1][:, -1], scores[0][:, -1])
        return bool(findings(self._model)[key])

    def step(self, batch: Batch, loop: Loop) -> None:
        text, rows = self._source.text, batch.rows
        lengths = {text.lengths(row) for row in rows} if text else set()
        is_uneven = len(lengths) > 1 and not (text and text.takes_mask and self._can_pad())
        apart = is_uneven or len(self._source.groups(rows)) > 1
        for own in [[row] for row in rows] if apart else [rows]:
            self._run(own, loop)

    def _run(self, rows: Any, loop: Loop) -> None:
        inputs, options = self._inputs(rows), self._options
        if loop.watchers and "logits_to_keep" in forward_parameters(self._model):
            options = {"logits_to_keep": 0} | options  # so that the head has the prompt too
        ids = inputs["input_ids"] if self._continues else torch.ones(len(rows), 1)
        mask = inputs.get("attention_mask") if self._continues else None
        prompts = [ids.shape[1]] * len(rows) if mask is None else mask.sum(1).tolist()
        counts = None
        try:
            is_recorded = any(isinstance(watcher, Recorder) for watcher in loop.watchers)
            with self._announcing(rows, prompts, is_recorded):
                made = _generate(self._model, inputs, options)
            new = made[:, ids.shape[1] * self._continues :].tolist()
            new = [own[: self._length(own)] for own in new]
            counts = [len(own) - (not self._continues) for own in new]
        finally:
            for watcher in loop.watchers:
                watcher._end_generation(counts)
        for place, (row, own) in enumerate(zip(rows, new, strict=True)):
            before = ids[place, -prompts[place] :].tolist() if self._continues else []
            self.texts[row] = self._decoded(before, own)

    def _length(self, tokens: list[int]) -> int:
        """Up to the end token, which a decoder may also begin with."""
        ends = (n for n, t in enumerate(tokens) if t in self._ends and (n or self._continues))
        return next(ends, len(tokens))

    def _decoded(self, prompt: list[int], new: list[int]) -> str:
        """With the prompt, since a tokenizer may drop a first space."""
        decode = self._sentences.tokenizer.decode
        with quiet_transformers():
            start, whole, alone = (
                decode(own, skip_special_tokens=True) for own in (prompt, prompt + new, new)
            )
        return str(whole.removeprefix(start) if whole.startswith(start) else alone)

    @contextmanager
    def _announcing(self, rows: Any, prompts: list[int], is_recorded: bool) -> Iterator[None]:
        steps = 0

        def announce(module: nn.Module, args: Any, kwargs: Any) -> None:
            nonlocal steps
            run = current_pass()
            if run is None or run.root != id(module):
                return
            name = "input_ids" if self._continues else "decoder_input_ids"
            given: Tensor | None = kwargs.get(name) if module is self._model else None
            beams = 1 if given is None else max(len(given) // len(rows), 1)
            if beams > 1 and is_recorded:
                raise ArgumentError(
                    "Beam search tries several texts for each row, so a Recorder cannot follow it. "
                    "Generate first, and extract from the finished texts."
                )
            own, lengths = ([n for n in each for _ in range(beams)] for each in (rows, prompts))
            layout = Layout(Given(module, args, kwargs), own, None, self._source.labels)
            run.layout = layout
            if given is not None and layout.is_announced:
                is_cached = steps > 0 and given.shape[1] == 1
                past = [length + steps - 1 if is_cached else 0 for length in lengths]
                layout.generation = Generation(lengths, past, steps)
                steps += 1

        with ExitStack() as stack:
            for module in [self._model] + ([] if self._continues else [self._model.get_encoder()]):
                hook = module.register_forward_pre_hook(announce, prepend=True, with_kwargs=True)
                stack.enter_context(hook)
            yield


def _as_chats(model: nn.Module, x: Any, sentences: Sentences) -> Source:
    prompts, tokenizer = x.items if isinstance(x, Texts) else as_strings(x), sentences.tokenizer
    if prompts is None or not getattr(tokenizer, "chat_template", None):
        raise InputError("`chat` needs texts, and a model that has a chat template.")
    chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
    texts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)
    source = IdSource(model, tokenizer(texts, add_special_tokens=False)["input_ids"])
    source.names = x.names if isinstance(x, Texts) else names_of_rows(x)
    return source


def generate_text(
    model: Any,
    x: Any,
    max_tokens: int = 20,
    temperature: float = 0,
    chat: bool = False,
    batch_size: int = 32,
    progress: bool = False,
    row_names: list[str] | None = None,
    **options: Any,
) -> Generated:
    """The new text for each row. It is greedy at a temperature of 0; `options` go to `generate`.

    >>> len(generate_text(gpt2, ["I think that", "The weather"], max_tokens=3))
    2
    """
    module = hookable_module(model)
    if not getattr(unwrap(module), "can_generate", lambda: False)():
        raise ModelError(f"{type_name(module)} cannot generate. Load a model with a language head.")
    if not isinstance(temperature, int | float) or not temperature >= 0:
        raise ArgumentError(f"`temperature` must be a number of at least 0, not {temperature!r}.")
    if options.keys() & {"num_return_sequences", "return_dict_in_generate", "trust_remote_code"}:
        raise ArgumentError("generate_text() gives one text for each row. Repeat a row for more.")
    sentences, max_tokens = sentences_of(module), check_count(max_tokens, "max_tokens")
    source = _as_chats(module, x, sentences) if chat else source_for(model, x, row_names)
    source.names = row_names or source.names
    longest = max(map(source.text.length, source.all_rows())) if source.text else 0
    if not is_encoder_decoder(module) and longest + max_tokens - 1 > sentences.most:
        raise InputError(
            f"The model has {sentences.most} positions, and a prompt has {longest} tokens, which "
            f"leaves no room for {max_tokens} more."
        )
    own: dict[str, Any] = {"max_new_tokens": max_tokens, "use_cache": True}
    own |= {"do_sample": temperature > 0}
    own |= {"temperature": float(temperature)} if temperature else {}
    job = _Generating(source, sentences, own | {"pad_token_id": sentences.pad_id} | options)
    # The loop restores the random state, so the draw that moves it on is made here.
    seed = int(torch.randint(2**62, ())) if (own | options)["do_sample"] else 0
    with Loop(source, check_count(batch_size, "batch_size")) as loop:
        torch.manual_seed(seed)
        with loop.progress(source.size, progress):
            loop.run(job)
    texts = Generated(job.texts[row] for row in source.all_rows())
    texts.row_names = source.names
    return texts
