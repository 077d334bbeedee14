"""Addresses, `path[:part][#call]`: the one parser and the one printer."""

import difflib
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from ..operations.names import ATTENTION_PARTS, known_names
from ..utils.errors import LayerError, listing

T = TypeVar("T")

PARTS = ("input", "output")
FEATURES = "features"  # the part that a dictionary adds

_CALL = re.compile(r"(.+)#(\d+)", re.DOTALL)
_PART = re.compile(r"(.+):(\w+)", re.DOTALL)


class Site(NamedTuple):
    """A layer's path and a part of that layer. Without a part, the watcher's default applies."""

    path: str
    part: str = ""

    @property
    def is_inside(self) -> bool:
        """Return whether the part is an operation in the layer, or a part of its attention."""
        return self.part not in ("", *PARTS, FEATURES)

    def __str__(self) -> str:
        return f"{self.path}:{self.part}" if self.part else self.path


@dataclass(frozen=True, slots=True)
class Key:
    """One call of a site. Keys are equal across steps, so that a call's rows can be collected."""

    site: Site
    call: int  # within the pass, from 0
    step: int = field(default=0, compare=False)  # rises with each batch


class Address(NamedTuple):
    """A site, and one of its calls from 0, or all of them."""

    path: str
    part: str = ""
    call: int | None = None

    @property
    def site(self) -> Site:
        return Site(self.path, self.part)

    def __str__(self) -> str:
        return str(self.site) if self.call is None else f"{self.site}#{self.call + 1}"


def parse(text: str, is_path: Callable[[str], object] = lambda path: False) -> Address:
    """Split `text` into a path, a part and a call.

    The path is the longest beginning for which `is_path` holds, so a module's own name wins.
    """
    path, part, call = text, "", None
    if not is_path(path) and (numbered := _CALL.fullmatch(path)):
        path, call = numbered[1], int(numbered[2]) - 1
    if not is_path(path) and (parted := _PART.fullmatch(path)):
        path, part = parted[1], parted[2]
    return Address(path, part, call)


def check_address(address: Address) -> None:
    """Refuse a call that is numbered below 1, and a part that no layer can have."""
    if address.call is not None and address.call < 0:
        raise LayerError(f"Calls are numbered from 1, so there is no '{address}'.", address.path)
    part = address.part
    named_parts = (*PARTS, *ATTENTION_PARTS, FEATURES)
    if part and part not in named_parts and part not in known_names():
        near = difflib.get_close_matches(part, [*named_parts, *known_names()], 2)
        hint = f" Did you mean {listing(near)}?" if near else ""
        raise LayerError(
            f"Layer '{address.path}' has no part '{part}'; it has {listing(named_parts, 9)} or an "
            f"operation that find_ops() lists.{hint}",
            address.path,
        )


def names_of(keys: Iterable[Key], asked: Iterable[Address] = ()) -> dict[Key, str]:
    """Return each key's name, with its call where the site has several or one was asked for."""
    keys = list(keys)
    numbered = {key.site for key in keys if key.call}
    numbered |= {address.site for address in asked if address.call is not None}
    return {
        key: str(Address(*key.site, key.call if key.site in numbered else None)) for key in keys
    }


def for_key(options: Mapping[str, T], key: Key, default: T) -> T:
    """Return the entry for this very call, or else that for its site, or else `default`."""
    return options.get(str(Address(*key.site, key.call)), options.get(str(key.site), default))
