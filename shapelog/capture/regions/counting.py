"""Counting each occurrence of a region, and later its backward pass."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, Protocol

from shapelog._torch import internals
from shapelog.capture.autograd import NodeName
from shapelog.core.ops import launches_kernel, traits
from shapelog.core.ops.regions import backward_of
from shapelog.core.run import Place
from shapelog.core.signature import Signature

_MOST_AWAITED = 1 << 17  # autograd nodes of regions, whose backward pass may never come
_ADDITIONS = ("aten.add.Tensor", "aten.add_.Tensor")


class Rows(Protocol):
    """What the counter needs of the recorder."""

    def row_for(self, signature: Signature, phase: str) -> Any: ...

    def site_of(self, row: Any, place: Place) -> Any: ...

    def row_changed(self, row: Any) -> None: ...


@dataclass(slots=True)
class _Occurrence:
    forward: Any  # its row
    place: Place
    accumulations: int  # that are its own; autograd also adds gradients from outside it
    backward_pass: int = -1  # the latest that has reached it
    lists_members: bool = False


class RegionCounter:
    """The finders of patterns and of modules both report to it."""

    def __init__(self, rows: Rows) -> None:
        self._rows = rows
        self._forward_rows: dict[tuple, Any] = {}
        self._backward_rows: dict[Any, Any] = {}  # by the forward row
        self._occurrences: dict[NodeName, list[_Occurrence]] = {}

    def count(
        self,
        signature: Signature,
        members: Callable[[], list[Signature]],
        place: Place,
        nodes: Iterable[NodeName],
        accumulations: int,
    ) -> None:
        """`accumulations` is how many gradients its backward pass adds up itself."""
        key = signature.op, signature.inputs, signature.region
        if key not in self._forward_rows:
            row = self._rows.row_for(_with_members(signature, members()), "forward")
            self._forward_rows[key] = row
        occurrence = _Occurrence(self._forward_rows[key], place, accumulations)
        self._rows.site_of(occurrence.forward, place).add(1)
        for node in nodes:
            self._occurrences.setdefault(node, []).append(occurrence)
        if len(self._occurrences) > _MOST_AWAITED:
            self._occurrences = dict(list(self._occurrences.items())[_MOST_AWAITED // 2 :])

    def note_backward(self, call: Signature, node: NodeName) -> None:
        """Takes each call of a backward pass, with the node that made it."""
        for occurrence in self._occurrences.get(node, ()):
            forward = occurrence.forward
            if occurrence.backward_pass != internals.graph_task_id():
                occurrence.backward_pass = internals.graph_task_id()
                occurrence.lists_members = forward not in self._backward_rows
                if occurrence.lists_members:
                    row = self._rows.row_for(backward_of(forward.signature), "backward")
                    occurrence.lists_members = not row.signature.members
                    self._backward_rows[forward] = row
                self._rows.site_of(self._backward_rows[forward], occurrence.place).add(1)
            if occurrence.lists_members and launches_kernel(call.op):
                occurrence.accumulations -= call.op in _ADDITIONS
                if call.op not in _ADDITIONS or occurrence.accumulations >= 0:
                    row = self._backward_rows[forward]
                    row.signature = _with_members(row.signature, [call])
                    self._rows.row_changed(row)


def _with_members(signature: Signature, calls: list[Signature]) -> Signature:
    assert signature.region is not None
    kept = (call for call in calls if call.op not in traits.COLLECTIVES)
    members = (*signature.region.members, *((call.op, call.to_json()) for call in kept))
    return replace(signature, region=replace(signature.region, members=members))
