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
    """One key in some hook tables, hidden from copies until it is removed."""

    def __init__(self, key: int, *tables: Table) -> None:
        self._key = key
        self._tables = [weakref.ref(table) for table in tables]
        for table in tables:
            vars(table).setdefault("__reduce_ex__", _Omission(table)).keys.add(key)

    @classmethod
    def add(cls, hooks: Table, with_kwargs: Table, hook: Callable[..., Any]) -> "Entry":
        """What `register_forward_hook(with_kwargs=True)` does, given the tables alone."""
        key = RemovableHandle(hooks).id
        while key in hooks:  # an unpickled table has ids from another process
            key = RemovableHandle(hooks).id
        hooks[key], with_kwargs[key] = hook, True
        return cls(key, hooks, with_kwargs)

    def remove(self) -> None:
        while self._tables:
            table = self._tables.pop()()
            if table is None:
                continue
            table.pop(self._key, None)
            omitted = vars(table)["__reduce_ex__"].keys
            omitted.discard(self._key)
            if not omitted:
                del vars(table)["__reduce_ex__"]
