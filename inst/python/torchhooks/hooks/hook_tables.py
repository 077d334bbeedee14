"""Entries in a module's hook tables that copies and pickles of the module leave out.

A watcher that the model itself holds is copied with it, empty, and taps the copy.
"""

import weakref
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import nn
from torch.utils.hooks import RemovableHandle

from ..utils.private import ALWAYS_CALLED, FORWARD_HOOK_TABLES

Table = OrderedDict[int, Any]


class Tables(NamedTuple):
    """A module's hook tables. Unlike the module, they are usable midway through unpickling."""

    before: Table
    before_with_kwargs: Table
    after: Table
    after_with_kwargs: Table
    after_errors: Table | None = None

    @classmethod
    def of(cls, module: nn.Module) -> "Tables":
        return cls(*(vars(module)[name] for name in (*FORWARD_HOOK_TABLES, ALWAYS_CALLED)))


class _Omission(set[int]):
    """The keys of one table that copies leave out.

    It stands in for the table's `__reduce_ex__`, which copying looks up.
    """

    __slots__ = ("table",)

    def __init__(self, table: Table) -> None:
        self.table = weakref.ref(table)

    def __call__(self, protocol: int) -> tuple[Any, ...]:
        items = [item for item in (self.table() or {}).items() if item[0] not in self]
        return OrderedDict, (), None, None, iter(items)


class Entry:
    """One key in some hook tables, hidden from copies until it is removed."""

    __slots__ = ("_key", "_omissions")

    def __init__(self, key: int, *tables: Table) -> None:
        self._key = key
        self._omissions = [vars(t).setdefault("__reduce_ex__", _Omission(t)) for t in tables]
        for omission in self._omissions:
            omission.add(key)

    @classmethod
    def add(cls, hooks: Table, hook: Callable[..., Any], *flags: Table) -> "Entry":
        """Add a hook as `register_forward_hook(with_kwargs=True)` does, given the tables alone."""
        key = RemovableHandle(hooks).id
        while key in hooks:  # an unpickled table has ids from another process
            key = RemovableHandle(hooks).id
        hooks[key] = hook
        for table in flags:
            table[key] = True
        return cls(key, hooks, *flags)

    def remove(self) -> None:
        while self._omissions:
            omission = self._omissions.pop()
            omission.discard(self._key)
            if (table := omission.table()) is not None:
                table.pop(self._key, None)
                if not omission:
                    del vars(table)["__reduce_ex__"]
