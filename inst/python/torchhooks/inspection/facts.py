"""The one record of what dry runs have found about a model, and of what its user has stated."""

import weakref
from collections.abc import Callable, Hashable
from functools import wraps
from inspect import unwrap as unwrapped
from typing import Any, NamedTuple, TypeVar

from torch import nn

from ..modules.fingerprint import Fingerprint
from ..modules.models import unwrap
from ..utils import private
from ..utils.errors import DryRunError, warn
from ..values.layout import Layout

Finder = TypeVar("Finder", bound=Callable[..., Any])  # it takes a layout, and hashable details


class Fact(NamedTuple):
    """A statement about a model that is true, false or unknown.

    Attributes:
        fact: The statement's name, such as "causal".
        value: Whether it holds, or None if that is unknown.
        evidence: A sentence on how it was found, or on why it is unknown.
    """

    fact: str
    value: bool | None
    evidence: str


class _Finding(NamedTuple):
    """A cached answer, with the model and the total text length that it holds for."""

    stamp: tuple[Hashable, ...]  # of the model and the input that it was found on
    width: int
    answer: Any


_MOST_FINDINGS = 64  # for each model

_findings: weakref.WeakKeyDictionary[nn.Module, dict[Hashable, _Finding]]
_findings = weakref.WeakKeyDictionary()
stated: weakref.WeakKeyDictionary[nn.Module, dict[str, bool]] = weakref.WeakKeyDictionary()


def stated_fact(model: nn.Module, name: str) -> Fact | None:
    """Return the fact of that name if the user has stated it, else None."""
    value = stated.get(model, {}).get(name)
    return None if value is None else Fact(name, value, "You stated it.")


def is_said_to_mix_rows(model: nn.Module) -> bool:
    return stated.get(unwrap(model), {}).get("mixes_rows", False)


def found_fact(name: str, value: bool | None, test: str, if_true: str, if_false: str) -> Fact:
    """Return a dry run's fact, whose evidence is `test` followed by `if_true` or `if_false`."""
    evidence = f"{test} {if_true if value else if_false}"
    return Fact(name, value, "No dry run could show it." if value is None else evidence)


def _recall(
    layout: Layout, key: Hashable, by_weights: bool, width: int, find: Callable[[], Any]
) -> Any:
    """Return the cached answer if it still holds, or else call `find` and cache what it gives."""
    cache, findings = layout.cache, _findings.setdefault(layout.model, {})
    fingerprint = cache.fingerprints.setdefault(layout.model, Fingerprint(layout.model))
    weights = fingerprint.weights if by_weights else False
    structure, numbers = fingerprint.structure_and_numbers
    stamp = structure, weights, numbers, layout.sizes
    finding = findings.pop(key, None)
    # In a user's own loop, a counter or a new size must not cost a dry run at each pass.
    checked = len(stamp) if cache.is_call else 2
    if finding is None or finding.stamp[:checked] != stamp[:checked] or finding.width < width:
        try:
            can_run = layout.is_dense and not private.in_transform()
            finding = _Finding(stamp, width, find() if can_run else None)
        except DryRunError as error:
            if cache.is_call:
                cache.assume(f"{error}.")
            else:
                warn("dry_run", str(error))
            return None
        if finding.answer is None or cache.assumptions:
            return finding.answer
    findings[key] = finding
    if len(findings) > _MOST_FINDINGS:
        del findings[next(iter(findings))]
    return finding.answer


def known_in_call(recall: Callable[..., Any], layout: Layout, *details: Hashable) -> Any:
    """Return what a `remembered` function has already answered in this call, or else None."""
    return layout.cache.answers.get((layout.model, (unwrapped(recall), layout.kind, details), 0))


def remembered(by_weights: bool = False, by_width: bool = False) -> Callable[[Finder], Finder]:
    """Cache a function's answer for each kind of input, for as long as the model stays the same.

    Only with `by_weights` do the values of its weights count, and with `by_width` an answer does
    not serve longer texts. None means unknown. It is also the answer where no dry run can be made,
    and is kept only in the `CallCache` of the call that got it.
    """

    def decorate(find: Callable[..., Any]) -> Any:
        @wraps(find)
        def recall(layout: Layout, *details: Hashable) -> Any:
            key = find, layout.kind, details
            answers = layout.cache.answers
            width = (
                sum(sequence.length for sequence in layout.sequences.values()) if by_width else 0
            )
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
