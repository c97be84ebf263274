"""Matching the patterns as a program runs, and counting them and their backward passes."""

import contextlib
from collections import deque
from dataclasses import dataclass, replace
from threading import RLock
from typing import Any, Protocol

import torch

from shapelog._torch import internals
from shapelog._torch.internals import after_backward_pass
from shapelog.capture.patterns import cross_entropy, glu, linear_cross_entropy, rms_norm, rope
from shapelog.capture.patterns.graph import TracedCall
from shapelog.capture.patterns.match import Computation, Incomplete, PatternRule
from shapelog.capture.patterns.tracing import Tracer
from shapelog.core.ops import launches_kernel
from shapelog.core.ops.regions import backward_of
from shapelog.core.signature import Signature

RULES = [module.PATTERN for module in (rms_norm, rope, glu, cross_entropy, linear_cross_entropy)]
_RULES_BY_ANCHOR = {
    anchor: [rule for rule in RULES if anchor in rule.anchors]
    for any_rule in RULES
    for anchor in any_rule.anchors
}
_REACH = 128  # calls; a pattern's first and last are no further than this from its anchor
_MOST_AWAITED = 1 << 17  # autograd nodes of patterns, whose backward pass may never come
_ADDITIONS = ("aten.add.Tensor", "aten.add_.Tensor")


class Counts(Protocol):
    """What the finder needs of the recorder."""

    def row_for(self, signature: Signature, phase: str, module: str | None) -> Any: ...
    def row_changed(self, row: Any) -> None: ...


@dataclass(slots=True)
class _Occurrence:
    forward: Any  # its row
    accumulations: int  # that are its own; autograd also adds gradients from outside it
    backward_pass: int = -1  # the latest that has reached it
    lists_members: bool = False


class PatternFinder:
    """Finds the regions that are fused patterns, by the flow of data between calls."""

    def __init__(self, counts: Counts) -> None:
        self._counts = counts
        self._tracer = Tracer()
        self._lock = RLock()
        self._waiting: deque[TracedCall] = (
            deque()
        )  # to be matched, once the calls after them are known
        self._matched: deque[TracedCall] = deque()
        self._rows: dict[tuple, Any] = {}
        self._backward_rows: dict[int, Any] = {}  # by the `id` of the forward row
        self._occurrences: dict[tuple[int, int], list[_Occurrence]] = {}  # by autograd node
        self._recomputing: set[int] = set()  # the running backward passes that have made nodes

    def note(self, op: Any, args: tuple, kwargs: dict[str, Any], result: Any, row: Any) -> None:
        """Takes each call that has returned, and its row."""
        if row.phase == "optimizer":
            return
        with self._lock:
            # With gradients on, a backward pass is running a checkpointed forward pass again.
            if row.phase == "backward" and not torch.is_grad_enabled():
                self.match_waiting()
                self._note_backward(row.signature)
                return
            self._note_recomputation(internals.graph_task_id())
            self._waiting += self._tracer.trace(op, args, kwargs, result, row)
            while len(self._waiting) > _REACH:
                self._match_oldest()

    def _note_recomputation(self, task: int) -> None:
        if task == -1:
            self._recomputing.clear()  # of a backward pass that raised
        elif task not in self._recomputing:
            self._recomputing.add(task)
            after_backward_pass(lambda: self._recomputing.discard(task))

    def _running_node(self) -> tuple[int, int]:
        """Each thread numbers its own nodes, and a GPU's backward pass has its own thread.

        So a number alone is ambiguous. A nested pass runs the nodes that the pass around it made.
        """
        task = internals.graph_task_id()
        around = max((outer for outer in tuple(self._recomputing) if outer < task), default=-1)
        return around, internals.running_autograd_node()

    def overwritten(self, tensors: list[torch.Tensor]) -> None:
        self._tracer.overwritten(tensors)

    def match_waiting(self) -> None:
        with self._lock:
            while self._waiting:
                self._match_oldest()

    def close(self) -> None:
        with self._lock:
            self.match_waiting()
            while self._matched:
                self._tracer.forget(self._matched.popleft())

    def _match_oldest(self) -> None:
        call = self._waiting.popleft()
        for rule in _RULES_BY_ANCHOR.get(call.function, ()):
            if match := rule.match(call):
                with contextlib.suppress(Incomplete):
                    self._count(rule, Computation(match), call.module)
        self._matched.append(call)
        if len(self._matched) > _REACH:
            self._tracer.forget(self._matched.popleft())

    def _count(self, rule: PatternRule, computation: Computation, module: str | None) -> None:
        signature = computation.signature(rule.op)
        key = signature.op, signature.inputs, signature.region
        if key not in self._rows:
            signature = _with_members(signature, computation.members())
            self._rows[key] = self._counts.row_for(signature, "forward", module)
        row = self._rows[key]
        _add_call(row)
        occurrence = _Occurrence(row, computation.accumulations())
        for node in {call.autograd_node for call in computation.calls} - {None}:
            self._occurrences.setdefault(node, []).append(occurrence)  # type: ignore[arg-type]
        if len(self._occurrences) > _MOST_AWAITED:
            self._occurrences = dict(list(self._occurrences.items())[_MOST_AWAITED // 2 :])

    def _note_backward(self, call: Signature) -> None:
        for occurrence in self._occurrences.get(self._running_node(), ()):
            forward = occurrence.forward
            if occurrence.backward_pass != internals.graph_task_id():
                occurrence.backward_pass = internals.graph_task_id()
                occurrence.lists_members = id(forward) not in self._backward_rows
                if occurrence.lists_members:
                    backward = backward_of(forward.signature)
                    row = self._counts.row_for(backward, "backward", forward.module)
                    occurrence.lists_members = not row.signature.members
                    self._backward_rows[id(forward)] = row
                _add_call(self._backward_rows[id(forward)])
            if occurrence.lists_members and launches_kernel(call.op):
                occurrence.accumulations -= call.op in _ADDITIONS
                if call.op not in _ADDITIONS or occurrence.accumulations >= 0:
                    row = self._backward_rows[id(forward)]
                    row.signature = _with_members(row.signature, [call])
                    self._counts.row_changed(row)


def _add_call(row: Any) -> None:
    row.calls[0] += 1
    row.calls[1] += 1


def _with_members(signature: Signature, calls: list[Signature]) -> Signature:
    assert signature.region is not None
    members = (*signature.region.members, *((call.op, call.to_json()) for call in calls))
    return replace(signature, region=replace(signature.region, members=members))
