"""Matching the patterns as a program runs."""

import contextlib
from collections import deque
from typing import Any

import torch

from shapelog.capture.patterns import cross_entropy, glu, linear_cross_entropy, rms_norm, rope
from shapelog.capture.patterns.graph import TracedCall
from shapelog.capture.patterns.match import Computation, Incomplete
from shapelog.capture.patterns.tracing import Tracer
from shapelog.capture.regions.counting import RegionCounter

RULES = [module.PATTERN for module in (rms_norm, rope, glu, cross_entropy, linear_cross_entropy)]
_RULES_BY_ANCHOR = {
    anchor: [rule for rule in RULES if anchor in rule.anchors]
    for any_rule in RULES
    for anchor in any_rule.anchors
}
_REACH = 128  # calls; a pattern's first and last are no further than this from its anchor


class PatternFinder:
    """Finds the regions that are fused patterns, by the flow of data between calls."""

    def __init__(self, counter: RegionCounter) -> None:
        self._counter = counter
        self._tracer = Tracer()
        self._waiting: deque[TracedCall] = deque()  # until the calls after them are known
        self._matched: deque[TracedCall] = deque()

    def note(self, op: Any, args: tuple, kwargs: dict[str, Any], result: Any, site: Any) -> None:
        """Takes each call of a forward pass once it has returned."""
        self._waiting += self._tracer.trace(op, args, kwargs, result, site)
        while len(self._waiting) > _REACH:
            self._match_oldest()

    def overwritten(self, tensors: list[torch.Tensor]) -> None:
        self._tracer.overwritten(tensors)

    def match_waiting(self) -> None:
        while self._waiting:
            self._match_oldest()

    def close(self) -> None:
        self.match_waiting()
        while self._matched:
            self._tracer.forget(self._matched.popleft())

    def _match_oldest(self) -> None:
        call = self._waiting.popleft()
        for rule in _RULES_BY_ANCHOR.get(call.function, ()):
            if match := rule.match(call):
                with contextlib.suppress(Incomplete):
                    found = Computation(match)
                    nodes = {each.autograd_node for each in found.calls if each.autograd_node}
                    signature, additions = found.signature(rule.op), found.accumulations()
                    self._counter.count(signature, found.members, call.place, nodes, additions)
        self._matched.append(call)
        if len(self._matched) > _REACH:
            self._tracer.forget(self._matched.popleft())
