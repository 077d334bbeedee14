"""`Recorder`: every row of every batch of the user's own loop."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from ..core.errors import ArgumentError, check_choice, check_function, warn
from ..core.layers import Layers, by_call, match, select_layers
from ..core.memory import bytes_text, default_limit
from ..core.models import as_module, is_model
from ..core.nested import first_tensor, map_tensors
from ..hooks import silence
from ..hooks.call import Call, CallKey, parameter_names
from ..hooks.watcher import Watcher
from .reductions import Accumulator, AllRows, accumulator_for
from .result import Activations
from .rows import RowReader
from .surroundings import Surroundings, surroundings


class _Note(NamedTuple):
    around: Surroundings
    rows: Tensor | None = None  # an input, read before an in-place layer overwrites it
    inputs: Any = None  # for the condition


def _copied(value: Any) -> Any:
    return map_tensors(lambda tensor: tensor.detach().clone(), value)


class Recorder(Watcher):
    """Records layers' outputs, inputs or gradients over any number of batches.

    `condition` is a function of no arguments or of (module, input, output). `max_bytes` defaults
    to a quarter of the machine's memory; at the limit the recorder stops and keeps what it has.
    """

    _kind = "recorder"
    _only_stores = True

    def __init__(
        self,
        model: Any,
        layers: Layers = None,
        what: str = "output",
        pool: Any = None,
        reduction: Any = None,
        condition: Callable[..., Any] | None = None,
        training_only: bool = False,
        trainable_only: bool = False,
        max_bytes: float | None = None,
        element: Any = None,
        batch_dim: Any = None,
    ) -> None:
        super().__init__()
        selected = select_layers(model, layers)
        self.what = check_choice(what, "what", ("output", "input", "grad_output", "grad_input"))
        self._grad_of_output, self._grad_of_input = what == "grad_output", what == "grad_input"
        self._model = as_module(model) if is_model(model) else None
        self._reader: RowReader | None = RowReader(selected, pool, element, batch_dim)
        accumulator_for(reduction)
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

    def reset(self) -> None:
        self.full = False
        self._recorded: dict[CallKey, Accumulator] = {}
        self._order: dict[CallKey, int] = {}
        self._bytes = 0
        self._serial = -1
        self._rows_before_pass: dict[CallKey, int] = {}

    def remove(self) -> None:
        super().remove()
        self._reader = self._condition = self._reduction = None
        for accumulator in self._recorded.values():
            accumulator.close()

    def drop(self, layers: Layers) -> None:
        """Stop recording some layers, and free what was recorded from them."""
        dropped = set(match(self._layers, layers or ()))
        self._detach(dropped)
        for key in [key for key in self._recorded if key[0] in dropped]:
            self._bytes -= self._recorded.pop(key).nbytes

    def _in_call_order(self) -> dict[str, Accumulator]:
        keys = sorted(self._recorded, key=self._order.__getitem__)
        return by_call({key: self._recorded[key] for key in keys if self._recorded[key].rows})

    def _silent(self, cause: str = "") -> dict[str, str]:
        heard = (layer for (layer, _), accumulator in self._recorded.items() if accumulator.rows)
        return silence.unheard(self._layers, heard, self._causes, cause)

    @property
    def samples(self) -> dict[str, int]:
        """The rows seen by each layer."""
        seen = {name: accumulator.rows for name, accumulator in self._in_call_order().items()}
        return seen | dict.fromkeys(self._silent(), 0)

    @property
    def data(self) -> Activations:
        """A copy of what was recorded from each layer."""
        cause = silence.NO_BACKWARD if self.what.startswith("grad") else silence.NOT_RUN
        if self._selective:
            cause += ", or no call met the recorder's conditions"
        cause = "the first batch was over `max_bytes`" if self.full else cause
        recorded = self._in_call_order()
        silence.report_silent(self._silent(cause), fatal=not recorded)
        return Activations({name: accumulator.result() for name, accumulator in recorded.items()})

    def _start(self, call: Call) -> None:
        trains = (call.module if self._model is None else self._model).training
        frozen = self._trainable_only and not any(p.requires_grad for p in call.module.parameters())
        call.wanted = not (self.full or frozen or (self._training_only and not trains))
        if not call.wanted or self._reader is None:
            return
        around = surroundings(self._model)
        rows = (
            self._reader.read(call, call.inputs, around).clone() if self.what == "input" else None
        )
        inputs = _copied(tuple(call.inputs.values())) if self._condition_takes else None
        call.note = _Note(around, rows, inputs)

    def _finish(self, call: Call, output: Any) -> None:
        around, rows, inputs = call.note
        call.note = _Note(around)
        if self._condition is not None:
            given = (call.module, inputs, _copied(output)) if self._condition_takes else ()
            named = {"layer": call.layer} if "layer" in self._condition_takes[1:] else {}
            call.wanted = bool(self._condition(*given, **named))
        if call.wanted and self._reader is not None and not self.what.startswith("grad"):
            self._add(call, self._reader.read(call, output, around) if rows is None else rows)

    def _gradients(self, call: Call, inputs: dict[Any, Any], output: Any) -> None:
        value = inputs if self._grad_of_input else output
        if self._reader is not None and call.note is not None and first_tensor(value) is not None:
            self._add(call, self._reader.read(call, value, call.note.around))

    def _add(self, call: Call, rows: Tensor) -> None:
        if self.full:
            return
        if call.serial != self._serial:
            self._serial, self._rows_before_pass = call.serial, {}
        key = call.key
        if key not in self._recorded:
            self._recorded[key], self._order[key] = accumulator_for(self._reduction), call.order
        accumulator = self._recorded[key]
        if isinstance(accumulator, AllRows):
            self._rows_before_pass.setdefault(key, accumulator.rows)
            self._bytes += rows.nbytes
            if self._bytes > self._max_bytes:
                return self._stop(call.layer)
        accumulator.add(rows, call.serial)

    def _stop(self, layer: str) -> None:
        """Forget the unfinished pass, so that all layers keep the same rows."""
        self.full = True
        for key, rows in self._rows_before_pass.items():
            if isinstance(accumulator := self._recorded.get(key), AllRows):
                accumulator.keep_first(rows)
        warn(
            "full",
            f"The recorder stopped at layer '{layer}', as this batch would take it past "
            f"{bytes_text(self._max_bytes)} (`max_bytes`). It keeps the earlier batches. "
            "Use `pool` or `reduction`, or extract_activations() with `path`.",
        )


def n_samples(recorder: Recorder) -> dict[str, int]:
    """The rows seen by each layer."""
    if not isinstance(recorder, Recorder):
        raise ArgumentError(f"Expected a Recorder, not {type(recorder).__name__}.")
    return recorder.samples
