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
from .described import Described, Images, Sounds, Texts
from .source import Source
from .text import TextSource, is_encoder_decoder


def is_combined(x: Any) -> bool:
    members = x.values() if isinstance(x, Mapping) else x if type(x) in (tuple, list) else ()
    return any(isinstance(member, Described) for member in members)


def _names_argument(model: nn.Module, key: Any) -> bool:
    return isinstance(key, int) or key in forward_parameters(unwrap(model))


class CombinedSource(Source):
    """Each member fills the arguments that its preprocessing names, or else that of its own name.

    Members with unequal numbers of rows can only be run whole.
    """

    pads_itself = True

    def __init__(
        self, model: nn.Module, x: Any, choose: Callable[[nn.Module, Any], Source]
    ) -> None:
        given = dict(x) if isinstance(x, Mapping) else dict(enumerate(x))
        self._options = {k: v for k, v in given.items() if v is None or isinstance(v, Number | str)}
        beside = any(isinstance(member, Images | Sounds) for member in given.values())
        self.members: dict[Any, Source] = {}
        for key, member in given.items():
            if isinstance(member, Texts):
                self.members[key] = TextSource(model, member, beside and is_encoder_decoder(model))
            elif key not in self._options:
                named = isinstance(key, str) and not isinstance(member, Described)
                self.members[key] = choose(model, {key: member} if named else member)
        self._keys, self.model = list(given), model
        self._sizes = {member.size for member in self.members.values()}
        main = self._main()
        super().__init__(model, main.size)
        equal = [member for member in self.members.values() if member.size == main.size]
        self.names = next((member.names for member in equal if member.names), None)
        self.texts = next((member.texts for member in equal if member.texts), None)
        self.pictures = next((member.pictures for member in equal if member.pictures), None)
        self.can_be_split = len(self._sizes) == 1
        if self.can_be_split:
            self.text = next((member.text for member in equal if member.text), None)

    def _main(self) -> Source:
        """The one whose rows are the model's: that of its first argument."""
        firsts = {
            key: member.arguments([member.example_row]) for key, member in self.members.items()
        }
        merged = self._merged(lambda key, _: firsts[key])
        first = first_tensor(named_inputs(unwrap(self.model), *merged))
        owners = (key for key, own in firsts.items() if first_tensor(own) is first)
        return self.members[next(owners, next(iter(firsts)))]

    def _merged(self, own: Callable[[Any, Source], Arguments]) -> Arguments:
        args: list[Any] = []
        kwargs: dict[str, Any] = {}
        for key in self._keys:
            is_option = key in self._options
            option: Arguments = (self._options.get(key),), {}
            more, named = option if is_option else own(key, self.members[key])
            if more and isinstance(key, str):
                if not (is_option or _names_argument(self.model, key)):
                    takes = listing(forward_parameters(unwrap(self.model)))
                    raise InputError(f"The model has no argument '{key}'; it takes {takes}.")
                named = named | {key: more[0]}
            if twice := kwargs.keys() & named.keys():
                raise InputError(
                    f"Two members of `x` both fill {listing(twice)}. For two texts in a row, use "
                    "as_texts() with `pair` or `decoder`."
                )
            args += () if isinstance(key, str) else more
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
                own = {row: n for n, group in enumerate(member.groups(rows)) for row in group}
                groups = [
                    [row for row in group if own[row] == number]
                    for group in groups
                    for number in dict.fromkeys(own[row] for row in group)
                ]
            elif len(member.groups(member.all_rows())) > 1:
                raise InputError("Rows of unequal size need as many rows of each other input.")
        return groups

    @contextmanager
    def reading_ahead(self, rows: Iterable[int], batch_size: int) -> Iterator[None]:
        order = list(rows)
        with ExitStack() as stack:
            for member in self.members.values() if self.can_be_split else ():
                stack.enter_context(member.reading_ahead(order, batch_size))
            yield

    def files(self, row: int) -> list[Path]:
        members = self.members.values() if self.can_be_split else ()
        return [file for member in members for file in member.files(row)]

    def check_files(self) -> None:
        for member in self.members.values():
            member.skipped = self.skipped if self.can_be_split else None
            member.check_files()

    def faults(self, rows: Rows) -> dict[int, str]:
        members = self.members.values() if self.can_be_split else ()
        return {row: why for member in members for row, why in member.faults(rows).items()}

    def preparation(self) -> Any:
        return [member.preparation() for member in self.members.values()]

    def contents(self, files: bool = True) -> Iterator[bytes | memoryview]:
        yield repr((self._keys, self._options)).encode()
        for member in self.members.values():
            yield from member.contents(files)

    def steps(self) -> list[str]:
        return [step for member in self.members.values() for step in member.steps()]
