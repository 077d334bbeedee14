"""Finding the blocks that a model repeats, from how its layers are nested.

A block has several layers with weights, and siblings of its kind. Stages are repeated too, but
consist of such blocks, and are opened. Paths play no part, and of classes only their equality does.
"""

from collections import Counter
from functools import cache
from typing import NamedTuple

from torch import nn
from torch.nn.parameter import is_lazy

from .layers import ROOT, child_layers, is_container, is_parametrization
from .models import unwrap


class _Member(NamedTuple):
    """A layer that may be a block. Plain lists between it and its `parent` are looked through."""

    path: str
    module: nn.Module
    parent: str
    is_listed: bool  # it is in a ModuleList, which a model loops over


def _is_plain_list(module: nn.Module) -> bool:
    # By name, since an exported program's layers have only that of their class.
    return is_container(module) or type(unwrap(module)).__name__ == "Sequential"


def _kind(module: nn.Module) -> object:
    module = unwrap(module)
    return tuple(map(_kind, module.children())) if _is_plain_list(module) else type(module)


def _has_norm(module: nn.Module) -> bool:
    own = ([p.ndim for p in layer.parameters(recurse=False)] for layer in module.modules())
    return any(ranks and max(ranks) == 1 for ranks in own)


class _Search:
    """A search for blocks that have at least `fewest` weight matrices or kernels."""

    def __init__(self, fewest: int) -> None:
        self._fewest = fewest
        self._matrices = cache(lambda m: sum(is_lazy(p) or p.ndim > 1 for p in m.parameters()))

    def _members(self, path: str, module: nn.Module, parent: str) -> list[_Member]:
        members = []
        is_listed = isinstance(module, nn.ModuleList)
        for name, child in child_layers(path, module):
            has_layers = any(not is_parametrization(n) for n, _ in child_layers(name, child))
            if not has_layers or self._matrices(child) < self._fewest:
                continue
            inner = self._members(name, child, parent) if _is_plain_list(child) else []
            if inner or not is_container(child):
                members += inner or [_Member(name, child, parent, is_listed)]
        return members

    def _are_stages(self, repeats: list[_Member], inner: list[_Member]) -> bool:
        """Return whether modules of one kind mainly consist of the repeated modules `inner`.

        A block may repeat a part too, such as its attention or an expert, but has more beside it.
        """
        counts = [n for n in Counter((m.parent, _kind(m.module)) for m in inner).values() if n > 1]
        has_norms = all(_has_norm(member.module) for member in inner)
        if not counts or (_has_norm(repeats[0].module) and not has_norms):
            return False
        inside = sum(self._matrices(member.module) for member in inner)
        beside = sum(self._matrices(member.module) for member in repeats) - inside
        is_stack = has_norms and all(member.is_listed for member in inner)
        has_lengths = len(set(counts)) > 1 and len({_kind(m.module) for m in inner}) == 1
        return beside <= len(repeats) or (inside > beside and (is_stack or has_lengths))

    def blocks(self, parents: list[tuple[str, nn.Module]]) -> list[_Member]:
        """Return the blocks inside some modules of one kind."""
        members = [m for path, module in parents for m in self._members(path, module, path)]
        by_kind: dict[object, list[_Member]] = {}
        for member in members:
            by_kind.setdefault(_kind(member.module), []).append(member)
        blocks, singles = [], []
        for repeats in by_kind.values():
            inner = self.blocks([member[:2] for member in repeats])
            # The parts that each parent has once are repeated only because the parents are.
            has_siblings = len(repeats) > len({member.parent for member in repeats})
            if has_siblings or repeats[0].is_listed:
                blocks += inner if self._are_stages(repeats, inner) else repeats
            else:
                blocks += inner
                singles += [] if inner else repeats
        return blocks + (_among(blocks, singles, members) if len(parents) == 1 else [])


def _among(blocks: list[_Member], singles: list[_Member], members: list[_Member]) -> list[_Member]:
    """Return the `singles`, each alone of its kind, that lie between blocks or fill a stage."""
    places = [place for place, member in enumerate(members) if member in blocks]
    between = members[places[0] : places[-1]] if places else []
    stage_lists = {block.path.rsplit(".", 2)[0] for block in blocks if block.path.count(".") > 1}
    stage_lists -= {member.parent for member in members}
    in_a_stage = [
        m for m in singles if m.path.count(".") > 1 and m.path.rsplit(".", 2)[0] in stage_lists
    ]
    return [member for member in singles if member in between or member in in_a_stage]


def repeated_blocks(model: nn.Module) -> list[str]:
    """Return the paths of a model's blocks. Failing all else, one layer with weights will do."""
    for fewest in (2, 1):
        if blocks := _Search(fewest).blocks([(ROOT, model)]):
            return [block.path for block in blocks]
    return []
