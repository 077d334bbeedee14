"""The one record of what dry runs have found about a model, and of what its user has stated."""

import weakref
from collections.abc import Callable, Hashable
from functools import wraps
from typing import Any, NamedTuple, TypeVar

from torch import nn

from ..modules.fingerprint import Fingerprint
from ..modules.models import unwrap
from ..utils import private
from ..utils.errors import DryRunError, warn
from ..values.layout import Layout

Finder = TypeVar("Finder", bound=Callable[..., Any])  # it takes a layout, and hashable details


class Fact(NamedTuple):
    """Something about a model that is true, false or, with a `value` of None, unknown."""

    fact: str
    value: bool | None
    evidence: str


class _Finding(NamedTuple):
    stamp: tuple[Hashable, ...]  # of the model and the input that it was found on
    width: int
    answer: Any


_MOST_FINDINGS = 64  # for each model

_findings: weakref.WeakKeyDictionary[nn.Module, dict[Hashable, _Finding]]
_findings = weakref.WeakKeyDictionary()
stated: weakref.WeakKeyDictionary[nn.Module, dict[str, bool]] = weakref.WeakKeyDictionary()


def stated_fact(model: nn.Module, name: str) -> Fact | None:
    value = stated.get(model, {}).get(name)
    return None if value is None else Fact(name, value, "You stated it.")


def is_said_to_mix_rows(model: nn.Module) -> bool:
    return stated.get(unwrap(model), {}).get("mixes_rows", False)


def found_fact(name: str, value: bool | None, test: str, if_true: str, if_false: str) -> Fact:
    evidence = f"{test} {if_true if value else if_false}"
    return Fact(name, value, "No dry run could show it." if value is None else evidence)


def _recall(
    layout: Layout, key: Hashable, by_weights: bool, width: int, find: Callable[[], Any]
) -> Any:
    cache, findings = layout.cache, _findings.setdefault(layout.model, {})
    model = cache.fingerprints.setdefault(layout.model, Fingerprint(layout.model))
    stamp = model.structure, by_weights and model.weights, model.numbers, layout.sizes
    known = findings.pop(key, None)
    # In a user's own loop, a counter or a new size must not cost a dry run at each pass.
    checked = len(stamp) if cache.is_call else 2
    if known is None or known.stamp[:checked] != stamp[:checked] or known.width < width:
        try:
            can_run = layout.is_dense and not private.in_transform()
            known = _Finding(stamp, width, find() if can_run else None)
        except DryRunError as error:
            cache.assume(f"{error}.") if cache.is_call else warn("dry_run", str(error))
            return None
        if known.answer is None or cache.assumptions:
            return known.answer
    findings[key] = known
    if len(findings) > _MOST_FINDINGS:
        del findings[next(iter(findings))]
    return known.answer


def remembered(by_weights: bool = False, by_width: bool = False) -> Callable[[Finder], Finder]:
    """Keep a function's answer for each kind of input, for as long as the model stays the same.

    Only with `by_weights` do the values of its weights count, and with `by_width` an answer does
    not serve longer texts. None means unknown. It is also the answer where no dry run can be made,
    and lasts only for the inquiry that got it.
    """

    def decorate(find: Any) -> Any:
        @wraps(find)
        def recall(layout: Layout, *details: Hashable) -> Any:
            key, answers = (find, layout.kind, details), layout.cache.answers
            width = sum(each.length for each in layout.sequences.values()) if by_width else 0
            question = layout.model, key, width
            if question not in answers:
                # A recorder that the model holds runs in the copy too, and asks the same again.
                answers[question] = None
                try:
                    answer = _recall(layout, key, by_weights, width, lambda: find(layout, *details))
                finally:
                    del answers[question]
                answers[question] = answer
            return answers[question]

        return recall

    return decorate
