"""Entries in a module's hook tables that copies and pickles of the module leave out."""

import weakref
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import nn
from torch.utils.hooks import RemovableHandle

Table = OrderedDict[int, Any]


class Tables(NamedTuple):
    """A module's hook tables. Unlike the module, they are usable midway through unpickling."""

    before: Table
    before_with_kwargs: Table
    after: Table
    after_with_kwargs: Table

    @classmethod
    def of(cls, module: nn.Module) -> "Tables":
        names = ("_forward_pre_hooks", "_forward_hooks")
        return cls(*(vars(module)[name + end] for name in names for end in ("", "_with_kwargs")))


class _Omission:
    """Stands in for one table's `__reduce_ex__`, which both pickle and deepcopy look up."""

    def __init__(self, table: Table) -> None:
        self.table = weakref.ref(table)
        self.keys: set[int] = set()

    def __call__(self, protocol: int) -> tuple[Any, ...]:
        items = [item for item in (self.table() or {}).items() if item[0] not in self.keys]
        return OrderedDict, (), None, None, iter(items)


class Entry:
    """One forward hook or pre-hook, which is called with keyword arguments."""

    def __init__(self, hooks: Table, with_kwargs: Table, hook: Callable[..., Any]) -> None:
        self._tables = (weakref.ref(hooks), weakref.ref(with_kwargs))
        self.key = RemovableHandle(hooks).id
        while self.key in hooks:  # an unpickled table has ids from another process
            self.key = RemovableHandle(hooks).id
        for table, value in ((hooks, hook), (with_kwargs, True)):
            vars(table).setdefault("__reduce_ex__", _Omission(table)).keys.add(self.key)
            table[self.key] = value

    def remove(self) -> None:
        for reference in self._tables:
            table = reference()
            if table is None or "__reduce_ex__" not in vars(table):
                continue
            table.pop(self.key, None)
            omitted = vars(table)["__reduce_ex__"].keys
            omitted.discard(self.key)
            if not omitted:
                del vars(table)["__reduce_ex__"]
