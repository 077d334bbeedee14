"""What a `Hook` holds of one call, and how the parts of a batch become one call again."""

from typing import Any, NamedTuple

from ..core.nested import Path, tensor_paths
from ..values.by_row import RowValue
from ..values.gathered import Gathered, axes_in
from ..values.infer import infer_axes
from ..values.origin import Origin
from ..values.value import LayerTensor


class Seen(NamedTuple):
    """Copies of a call's inputs by name, if a function wants them, and of the site's value."""

    order: int
    origin: Origin
    inputs: dict[Any, Any] | None
    value: Any
    path: Path  # of the value, where it is one of the inputs


class Result(NamedTuple):
    order: int
    value: Any
    origin: Origin
    like: Seen | None  # what a pass gave, unless `value` is a function's result

    def axes(self) -> Any:
        return self.like and axes_in(self.origin, self.like.value, self.like.path)

    def by_row(self) -> RowValue | None:
        """Of its first tensor."""
        for path, tensor in tensor_paths(self.like.value, self.like.path) if self.like else ():
            value = infer_axes(LayerTensor(self.origin, path, tensor))
            return value.by_row if value.has_rows and not tensor.is_nested else None
        return None


def joined(parts: list[Seen]) -> Seen:
    """One call's values from each part of a batch, as those of the whole batch."""
    first = parts[0]
    assert first.origin.layout is not None
    rows = len(first.origin.layout.batch)
    inputs, values = Gathered(rows), Gathered(rows)
    for part in parts:
        assert part.origin.layout is not None
        places = part.origin.layout.places
        inputs.add(part.origin._replace(on_input=True), part.inputs, places)
        values.add(part.origin, part.value, places, part.path)
    return first._replace(inputs=inputs.result(), value=values.result())
