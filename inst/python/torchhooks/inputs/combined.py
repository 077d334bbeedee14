"""Several kinds of input for one model, such as CLIP's pictures and texts."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from numbers import Number
from pathlib import Path
from typing import Any

from torch import nn

from ..modules.call_stack import Arguments, forward_parameters, named_inputs
from ..modules.models import unwrap
from ..utils.errors import InputError, listing
from ..utils.nested import first_tensor
from ..utils.rows import Rows
from ..utils.types import Input
from .described import Described, Images, Sounds
from .source import Source
from .text import is_encoder_decoder
from .word_sources import AnyTexts, text_source


def is_combined(x: Input) -> bool:
    """Return whether `x` is a list or mapping with described pictures, sounds or texts in it."""
    if isinstance(x, Mapping):
        x = list(x.values())
    return type(x) in (tuple, list) and any(isinstance(member, Described) for member in x)


class CombinedSource(Source):
    """A source that joins the arguments of several others, its members.

    Each member fills the arguments that its preprocessing names, or else that of its own name.
    Members with unequal numbers of rows can only be run whole.
    """

    pads_itself = True

    def __init__(
        self, model: nn.Module, x: Input, choose: Callable[[nn.Module, Input], Source]
    ) -> None:
        parts = dict(x) if isinstance(x, Mapping) else dict(enumerate(x))
        self._options = {k: v for k, v in parts.items() if v is None or isinstance(v, Number | str)}
        has_media = any(isinstance(member, Images | Sounds) for member in parts.values())
        self.members: dict[Any, Source] = {}
        for key, member in parts.items():
            if isinstance(member, AnyTexts):
                to_decoder = has_media and is_encoder_decoder(model)
                self.members[key] = text_source(model, member, to_decoder)
            elif key not in self._options:
                named = isinstance(key, str) and not isinstance(member, Described)
                self.members[key] = choose(model, {key: member} if named else member)
        self._keys = list(parts)
        self.model = model  # _main() needs it before the base class sets it
        self._sizes = {member.size for member in self.members.values()}
        main = self._main()
        super().__init__(model, main.size)
        same_size = [member for member in self.members.values() if member.size == main.size]
        self.names = next((member.names for member in same_size if member.names), None)
        self.texts = next((member.texts for member in same_size if member.texts), None)
        self.pictures = next((member.pictures for member in same_size if member.pictures), None)
        self.can_be_split = len(self._sizes) == 1
        for key, member in self.members.items():
            if member.row_dims and not isinstance(key, str):
                raise InputError("Name the members of `x`, to use as_rows() beside other kinds.")
            self.row_dims = {**self.row_dims, **member.row_dims}
        self._row_members = same_size if self.can_be_split else []  # those that are read by row
        self.text = next((member.text for member in self._row_members if member.text), None)

    def _main(self) -> Source:
        """Return the member that fills the model's first argument, whose rows are the model's."""
        examples = {
            key: member.arguments([member.example_row]) for key, member in self.members.items()
        }
        merged = self._merged(lambda key, _: examples[key])
        first = first_tensor(named_inputs(unwrap(self.model), *merged))
        owners = (key for key, example in examples.items() if first_tensor(example) is first)
        return self.members[next(owners, next(iter(examples)))]

    def _merged(self, arguments_of: Callable[[Any, Source], Arguments]) -> Arguments:
        """Join the plain options and each member's `arguments_of` into the model's arguments."""
        args: list[Any] = []
        kwargs: dict[str, Any] = {}
        for key in self._keys:
            is_option = key in self._options
            option: Arguments = (self._options.get(key),), {}
            positional, named = option if is_option else arguments_of(key, self.members[key])
            if positional and isinstance(key, str):
                takes = forward_parameters(unwrap(self.model))
                if not is_option and key not in takes:
                    raise InputError(
                        f"The model has no argument '{key}'; it takes {listing(takes)}."
                    )
                named = named | {key: positional[0]}
            if twice := kwargs.keys() & named.keys():
                raise InputError(
                    f"Two members of `x` both fill {listing(twice)}. For two texts in a row, use "
                    "as_texts() with `pair` or `decoder`."
                )
            if not isinstance(key, str):
                args += positional
            kwargs |= named
        return tuple(args), kwargs

    def arguments(self, rows: Rows) -> Arguments:
        if self.can_be_split:
            return self._merged(lambda _, member: member.arguments(rows))
        if rows != self.all_rows():
            raise InputError(
                "To be split into batches, all inputs must have the same number of rows, not "
                f"{listing(sorted(size or 0 for size in self._sizes), quote='')}."
            )
        return self._merged(lambda _, member: member.arguments(member.all_rows()))

    def extremes(self) -> Arguments:
        return self._merged(
            lambda _, m: m.extremes() if m.text else m.arguments([m.example_row] * 2)
        )

    def groups(self, rows: Rows) -> list[Rows]:
        groups = [rows]
        for member in self.members.values():
            if self.can_be_split:
                group_of = {row: n for n, group in enumerate(member.groups(rows)) for row in group}
                groups = [
                    [row for row in group if group_of[row] == number]
                    for group in groups
                    for number in dict.fromkeys(group_of[row] for row in group)
                ]
            elif len(member.groups(member.all_rows())) > 1:
                raise InputError("Rows of unequal size need as many rows of each other input.")
        return groups

    @contextmanager
    def reading_ahead(self, rows: Iterable[int], batch_size: int) -> Iterator[None]:
        order = list(rows)
        with ExitStack() as stack:
            for member in self._row_members:
                stack.enter_context(member.reading_ahead(order, batch_size))
            yield

    def files(self, row: int) -> list[Path]:
        return [file for member in self._row_members for file in member.files(row)]

    def check_files(self) -> None:
        for member in self.members.values():
            member.skipped = self.skipped if self.can_be_split else None
            member.check_files()

    def faults(self, rows: Rows) -> dict[int, str]:
        return {row: why for part in self._row_members for row, why in part.faults(rows).items()}

    def preparation(self) -> Any:
        return [member.preparation() for member in self.members.values()]

    def contents(self, files: bool = True) -> Iterator[bytes | memoryview]:
        yield repr((self._keys, self._options)).encode()
        for member in self.members.values():
            yield from member.contents(files)

    def steps(self) -> list[str]:
        return [step for member in self.members.values() for step in member.steps()]
