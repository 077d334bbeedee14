"""The names of a circuit's senders and receivers, and the edges between them."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from torch import nn

from ...inspection.wiring import BlockParts
from ...utils.errors import ArgumentError, LayerError
from ...values.address import Address, parse
from ...values.selection import select_layers

QKV = ("query", "key", "value")


class BlockNodes(NamedTuple):
    """One block's places among all senders and all receivers."""

    heads: slice  # among the senders
    mlp: int | None
    qkv: slice  # among the receivers, as [part, head]
    mlp_input: int | None

    @property
    def head_count(self) -> int:
        return int(self.heads.stop - self.heads.start)


class Nodes:
    """All senders and receivers, in the order of the model.

    Attributes:
        reach: For each receiver, how many of the senders come before it.
        blocks: The places of each block's nodes.
    """

    def __init__(self, wiring: list[BlockParts], head_counts: Iterable[int]) -> None:
        self._wiring = wiring
        self.senders, self.receivers = ["input"], list[str]()
        self.reach: list[int] = []
        self.blocks = [
            self._add(n, *block) for n, block in enumerate(zip(wiring, head_counts, strict=True))
        ]
        self.receivers.append("output")
        self.reach.append(len(self.senders))
        self._senders = {name: place for place, name in enumerate(self.senders)}
        self._receivers = {name: place for place, name in enumerate(self.receivers)}

    def _add(self, number: int, parts: BlockParts, count: int) -> BlockNodes:
        heads = [f"L{number}H{head}" for head in range(count)]
        before, first = len(self.senders), len(self.receivers)
        self.senders += heads
        self.receivers += [f"{head}.{part[0]}" for part in QKV for head in heads]
        self.reach += [before] * 3 * count
        nodes = BlockNodes(
            slice(before, before + count), None, slice(first, first + 3 * count), None
        )
        if parts.mlp is None:
            return nodes
        self.senders.append(f"L{number}MLP")
        self.receivers.append(f"L{number}MLP")
        self.reach.append(before if parts.is_parallel else before + count)
        return nodes._replace(mlp=before + count, mlp_input=first + 3 * count)

    def edges(self) -> Iterator[tuple[str, str]]:
        """Yield every edge's sender and receiver, receiver by receiver."""
        for receiver, reach in zip(self.receivers, self.reach, strict=True):
            yield from ((sender, receiver) for sender in self.senders[:reach])

    def _unknown(self, name: str, role: str) -> ArgumentError:
        last = self.senders[self.blocks[-1].heads.stop - 1]
        examples = (
            f"'input', 'L0H0' to '{last}'"
            if role == "sender"
            else f"'L0H0.q' to '{last}.v', 'output'"
        )
        return ArgumentError(
            f"'{name}' is no {role} here. There are {examples}, and MLPs such as 'L0MLP'. Blocks "
            "and heads count from 0 in these names."
        )

    def _named(self, name: str) -> list[int]:
        """Return the receivers that a name stands for. A head stands for all three of its own."""
        names = (name, *(f"{name}.{part[0]}" for part in QKV))
        return [self._receivers[own] for own in names if own in self._receivers]

    def edge(self, sender: str, receiver: str) -> tuple[list[int], int]:
        """Return the places of an edge's receivers and of its sender."""
        if sender not in self._senders:
            raise self._unknown(sender, "sender")
        if not (receivers := self._named(receiver)):
            raise self._unknown(receiver, "receiver")
        if self._senders[sender] >= self.reach[receivers[0]]:
            raise ArgumentError(
                f"There is no edge from '{sender}' to '{receiver}', which is not after it."
            )
        return receivers, self._senders[sender]

    def _at(self, address: Address) -> list[int]:
        for parts, nodes in zip(self._wiring, self.blocks, strict=True):
            qkv = np.arange(nodes.qkv.start, nodes.qkv.stop).reshape(3, -1)
            is_within = f"{address.path}.".startswith(f"{parts.output}.")
            if is_within and address.part in QKV:
                return list(qkv[QKV.index(address.part)])
            for part, places in (
                ("heads", qkv),
                ("attention", qkv),
                ("mlp", np.array(nodes.mlp_input)),
            ):
                own = parse(getattr(parts, part) or "")
                is_module = address.path == own.path != parts.output
                if address == own or (is_module and address.part in ("", "input")):
                    return list(np.ravel(places))
        raise LayerError(
            f"'{address}' is no receiver. Give an attention, its ':query', ':key' or ':value', an "
            "MLP as transformer_parts() lists it, or a name such as 'L9H6.q' or 'output'.",
            address.path,
        )

    def receivers_of(self, model: nn.Module, names: Iterable[str]) -> np.ndarray:
        """Return a mask of the receivers that some names or addresses stand for."""
        chosen = np.zeros(len(self.receivers), bool)
        for name in names:
            places = self._named(name)
            if not places and name[:1] == "L" and name[1:2].isdigit():
                raise self._unknown(name, "receiver")
            for address in () if places else select_layers(model, name):
                places += self._at(address)
            chosen[places] = True
        return chosen
