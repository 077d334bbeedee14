"""`Recorder`, which keeps every row of every batch of the user's own loop."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ...hooks import silence
from ...hooks.call import Call, parameter_names
from ...hooks.watcher import Watcher
from ...modules.layers import Layers
from ...modules.models import as_module, is_model
from ...run.results import Descriptions
from ...run.row_reader import Read, RowReader
from ...run.sized_pools import SizedPool
from ...utils.errors import ArgumentError, check_choice, check_function, warn
from ...utils.memory import bytes_text, default_limit
from ...utils.nested import first_tensor, map_tensors
from ...utils.types import Element, Model, Nested
from ...values.address import Key
from ...values.results import Activations, labelled, row_names_of
from ...values.selection import pick, select_layers
from .reductions import Accumulator, AllRows, Steps, accumulator_for


class _Note(NamedTuple):
    """The copies that a recorder keeps from the start of a call to its end."""

    read: Read | None = None  # an input, before an in-place layer overwrites it
    inputs: Nested = None  # for the condition


def _copied(value: Nested) -> Nested:
    return map_tensors(lambda tensor: tensor.detach().clone(), value)


class Recorder(Watcher):
    """A hook that records layers' outputs, inputs or gradients over any number of batches.

    `pool`, `element` and `batch_dim` each take one value for all layers, or a mapping by address or
    glob. To run the batches as well, use `extract_activations`.

    Args:
        model: A module or a fastai Learner, or a list or mapping of modules.
        layers: Addresses or globs of the layers, such as "layer1.0.relu#2" or "fc:input". By
            default, the model's children, or the listed modules.
        what: Which value to record: "output", "input", "grad_output" or "grad_input".
        pool: How to shrink each row, as in `extract_activations`. A function sees padding as NaN.
        reduction: None keeps all rows. "sum", "mean", "var", "min" and "max" reduce over the rows
            in double precision and constant memory, skipping padding. A function of (accumulated,
            batch) gets its own last result, at first None, and a tensor.
        condition: A function of no arguments or of (module, input, output), which returns whether
            to record this call.
        training_only: Whether to record only while the model is in training mode.
        trainable_only: Whether to record only layers that have a trainable parameter.
        max_bytes: The size at which the recorder warns, stops and keeps the earlier batches. By
            default, a quarter of the memory.
        element: The name or position of the tensor to take from a nested value, or a sequence of
            those to go deeper. By default, its first.
        batch_dim: The axis that holds the rows, for layers where that cannot be found out.

    Attributes:
        data: A copy of what was recorded from each layer.
        samples: The number of rows that each layer has seen.
        full: Whether recording has stopped at `max_bytes`.

    >>> with Recorder(model, "2") as recorder:
    ...     _ = model(x[:5]), model(x[5:])
    >>> recorder.data["2"].shape
    torch.Size([20, 3])
    """

    _kind = "recorder"
    _only_stores = _reads_padding = True

    def __init__(
        self,
        model: Model,
        layers: Layers = None,
        what: str = "output",
        pool: str | SizedPool | Callable[..., Any] | Mapping[str, Any] | None = None,
        reduction: str | Callable[..., Any] | None = None,
        condition: Callable[..., Any] | None = None,
        training_only: bool = False,
        trainable_only: bool = False,
        max_bytes: float | None = None,
        element: Element = None,
        batch_dim: int | Mapping[str, int] | None = None,
    ) -> None:
        super().__init__()
        selected = select_layers(model, layers)
        self.what = check_choice(what, "what", ("output", "input", "grad_output", "grad_input"))
        self._grad_of_output = what.startswith("grad")
        self._model = as_module(model) if is_model(model) else None
        self._reader: RowReader | None = RowReader(selected, pool, element, batch_dim)
        self._reads_elements = element is not None
        accumulator_for(reduction)  # to refuse an unknown one now
        if condition is not None:
            check_function(condition, "condition")
        self._reduction, self._condition = reduction, condition
        self._condition_takes = [] if condition is None else parameter_names(condition)
        self._training_only, self._trainable_only = training_only, trainable_only
        self._selective = condition is not None or training_only or trainable_only
        self._max_bytes = default_limit() if max_bytes is None else max_bytes
        self._causes = silence.structural_causes(model, selected)
        self.reset()
        self._attach(selected)

    @property
    def _part(self) -> str:  # type: ignore[override]
        return self.what.removeprefix("grad_")

    def reset(self) -> None:
        """Free what was recorded, and start again from no rows."""
        self.full = False
        self._recorded: dict[Key, Accumulator] = {}
        self._order: dict[Key, int] = {}
        self._bytes = 0
        self._steps: dict[Key, Steps] = {}
        self._descriptions = Descriptions()

    def remove(self) -> None:
        """Take the recorder off the model. What was recorded stays readable."""
        super().remove()
        self._reader = self._condition = self._reduction = None
        for accumulator in self._recorded.values():
            accumulator.close()

    def drop(self, layers: Layers) -> None:
        """Stop recording some layers, and free what was recorded from them.

        Args:
            layers: Addresses or globs of the layers to drop.
        """
        by_name = {str(address): address for address in self._selection}
        self._detach(set(pick(by_name, layers or ())))
        for key in list(self._recorded):
            if not any(a.site == key.site and a.call in (None, key.call) for a in self._selection):
                self._bytes -= self._recorded.pop(key).nbytes

    def _heard(self) -> list[Key]:
        """Return the keys of the calls that gave any rows, in call order."""
        keys = sorted(self._recorded, key=self._order.__getitem__)
        return [key for key in keys if self._recorded[key].rows]

    @property
    def samples(self) -> dict[str, int]:
        """Return the number of rows that each layer has seen."""
        names = self._names(self._heard())
        seen = {name: self._recorded[key].rows for key, name in names.items()}
        return seen | dict.fromkeys(self._unheard(names, ""), 0)

    @property
    def data(self) -> Activations:
        """Return a copy of what was recorded from each layer."""
        cause = silence.NO_BACKWARD if self.what.startswith("grad") else silence.NOT_RUN
        if self._selective:
            cause += ", or no call met the recorder's conditions"
        cause = "the first batch was over `max_bytes`" if self.full else cause
        names = self._names(self._heard())
        silence.report_silent(self._unheard(names, cause), fatal=not names)
        recorded = {name: self._recorded[key] for key, name in names.items()}
        result = Activations({name: accumulator.result() for name, accumulator in recorded.items()})
        spans = {name: kept.spans() for name, kept in recorded.items() if isinstance(kept, AllRows)}
        self._descriptions.apply(result, names)
        if spans:
            # In a generation, an encoder's layers have other tokens than a decoder's.
            texts = {name: [labels.texts for labels, _ in spans[name]] for name in spans}
            fullest = max(spans, key=lambda name: (recorded[name].rows, any(texts[name])))
            labelled(result, spans[fullest]).label_tokens()
            row_names = {name: row_names_of(spans[name]) for name in spans}
            others = {name: rows for name, rows in row_names.items() if rows != row_names[fullest]}
            result.other_row_names = others or None
            apart = []
            if any(texts[fullest]):
                apart = [name for name in spans if set(texts[name]).isdisjoint(texts[fullest])]
            result.own_tokens = [*dict.fromkeys([*result.own_tokens, *apart])]
        return result

    def _start(self, call: Call) -> None:
        trains = (call.module if self._model is None else self._model).training
        frozen = self._trainable_only and not any(p.requires_grad for p in call.module.parameters())
        call.wanted = not (self.full or frozen or (self._training_only and not trains))
        if call.wanted:
            call.origin(self._model)
            inputs = _copied(tuple(call.inputs.values())) if self._condition_takes else None
            call.note = _Note(inputs=inputs)

    def _keeps_step(self, call: Call, value: Nested) -> bool:
        """Keep the value if it is a step of a generation, and return whether it is.

        The steps are read together once the generation ends.
        """
        layout = call.origin().layout
        if layout is None or not (layout.generation and layout.excerpts) or self._reader is None:
            return False
        by_row = self._reader.by_row(call, value, None)
        if call.key in self._steps:
            self._steps[call.key].add(by_row)
        else:
            self._steps[call.key] = Steps(call, by_row)
        return True

    def _end_generation(self, counts: list[int] | None) -> None:
        by_call, self._steps = self._steps, {}
        for steps in by_call.values():
            if counts is not None and self._reader is not None:
                self._add(steps.call, self._reader.pooled(steps.call, steps.joined(counts), None))

    def _value(self, call: Call, value: Nested) -> None:
        if self._keeps_step(call, value):
            call.wanted, call.note = False, _Note()
        elif call.on_input and self._reader is not None and not self.what.startswith("grad"):
            read = self._reader.read(call, value)
            call.note = call.note._replace(read=read._replace(rows=read.rows.clone()))

    def _finish(self, call: Call, output: Nested) -> None:
        (read, inputs), call.note = call.note, None
        if self._condition is not None and call.wanted:
            args = (call.module, inputs, _copied(output)) if self._condition_takes else ()
            kwargs = {"layer": call.layer} if "layer" in self._condition_takes[1:] else {}
            call.wanted = bool(self._condition(*args, **kwargs))
        if call.wanted and self._reader is not None and not self.what.startswith("grad"):
            self._add(call, read or self._reader.read(call, output))

    def _gradients(self, call: Call, inputs: dict[Any, Any], output: Nested) -> None:
        value = inputs if call.on_input else output
        if self._reader is not None and first_tensor(value) is not None:
            self._add(call, self._reader.read(call, value))

    def _add(self, call: Call, read: Read) -> None:
        if self.full:
            return
        key = call.key
        if key not in self._recorded:
            self._recorded[key], self._order[key] = accumulator_for(self._reduction), call.order
        accumulator = self._recorded[key]
        if isinstance(accumulator, AllRows):
            self._bytes += read.rows.nbytes
            if self._bytes > self._max_bytes:
                return self._stop(call)
        self._descriptions.describe(key, read.source, accumulator.axes(read.axes))
        accumulator.add(read.rows, call.origin())

    def _stop(self, call: Call) -> None:
        """Forget the unfinished batch, so that all layers keep the same rows."""
        self.full = True
        for accumulator in self._recorded.values():
            if isinstance(accumulator, AllRows):
                accumulator.forget(call.key.step)
        warn(
            "full",
            f"The recorder stopped at layer '{call.layer}', as this batch would take it past "
            f"{bytes_text(self._max_bytes)} (`max_bytes`). It keeps the earlier batches. "
            "Use `pool` or `reduction`, or extract_activations() with `path`.",
        )


def n_samples(recorder: Recorder) -> dict[str, int]:
    """Return the number of rows that each layer of a recorder has seen.

    Args:
        recorder: A `Recorder`.

    >>> with Recorder(model, "2") as recorder:
    ...     _ = model(x), model(x)
    >>> n_samples(recorder)
    {'2': 40}
    """
    if not isinstance(recorder, Recorder):
        raise ArgumentError(f"Expected a Recorder, not {type(recorder).__name__}.")
    return recorder.samples
