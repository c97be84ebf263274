"""A pattern, one occurrence of it, and the signature that this becomes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from shapelog.capture.patterns.graph import NOISE, Node, TracedCall
from shapelog.core.ops import launches_kernel
from shapelog.core.ops.regions import PICK
from shapelog.core.signature import Signature, Symbol, TensorSpec, Value, short_dtype
from shapelog.core.signature.region import Region, Step, variable

_MOST_STEPS = 64


@dataclass(frozen=True)
class Match:
    """One occurrence of a pattern, by its arguments and its output."""

    output: Node
    arguments: Mapping[str, Any]  # of a fused function, in order: nodes and constants
    keywords: Mapping[str, Any] = field(default_factory=dict)  # those that are not its defaults
    # Nodes that are computed from the arguments in another way than the program did.
    rewired: Mapping[Node, Node] = field(default_factory=dict)


@dataclass(frozen=True)
class PatternRule:
    """How to recognise one fused pattern."""

    op: str
    anchors: tuple[str, ...]  # every occurrence calls one of these functions once
    match: Callable[[TracedCall], Match | None]  # given that call


class Incomplete(Exception):
    """The output depends on something that is no argument of the pattern."""


class Computation:
    """The calls that lead from a match's arguments to its output, each after its inputs."""

    def __init__(self, match: Match) -> None:
        self._match = match
        self.given = {**match.arguments, **match.keywords}
        self._names = {node: name for name, node in self.given.items() if isinstance(node, Node)}
        self._results: dict[TracedCall, Symbol] = {}
        self.calls: list[TracedCall] = []
        self.steps: list[Step] = []
        self._nodes_computed = 0
        self._value(match.output)

    def _value(self, value: Any) -> Value:
        if isinstance(value, list | tuple):
            return tuple(map(self._value, value))
        if isinstance(value, torch.dtype | torch.memory_format):
            return Symbol(type(value).__name__, str(value).removeprefix("torch."))
        if not isinstance(value, Node):
            return value
        node = self._match.rewired.get(value, value)
        if node not in self._names:
            self._names[node] = self._compute(node).name
        return variable(self._names[node])

    def _compute(self, node: Node) -> Symbol:
        call = node.call
        self._nodes_computed += 1
        if call is None or call.function == NOISE or self._nodes_computed > _MOST_STEPS:
            raise Incomplete
        if call not in self._results:
            args = tuple(map(self._value, call.args))
            kwargs = tuple((name, self._value(value)) for name, value in call.kwargs.items())
            self._results[call] = self._step(call.function, args, kwargs)
            self.calls.append(call)
        result = self._results[call]
        if call.function in ("split", "split_with_sizes", "unbind"):
            return self._step(PICK, (result, call.outputs.index(node)))
        floats = {operand.dtype for operand in call.inputs if operand.dtype.is_floating_point}
        if call.in_place and len(floats) > 1:  # the step is not in place, so it would be promoted
            return self._step("to", (result, self._value(node.dtype)))
        return result

    def _step(self, function: str, args: tuple[Value, ...], kwargs: tuple = ()) -> Symbol:
        self.steps.append(Step(f"t{len(self.steps)}", function, args, kwargs))
        return variable(self.steps[-1].result)

    def signature(self, op: str) -> Signature:
        """Without its members, which take a while to describe."""
        inputs = tuple((name, self._input(value)) for name, value in self.given.items())
        is_tracked = any(call.autograd_node is not None for call in self.calls)
        requires_grad = tuple(
            name
            for name, node in self.given.items()
            if is_tracked and isinstance(node, Node) and node.requires_grad
        )
        region = Region(tuple(self.steps), tuple(self._match.keywords), requires_grad)
        return Signature(op, inputs, (_spec(self._match.output),), region=region)

    def _input(self, value: Any) -> Value:
        if not isinstance(value, Node):
            return value
        if not value.dtype.is_floating_point:  # a member's row has summarised its values
            for call in filter(self._results.__contains__, value.users):
                logged = call.site.signature.input_tensors[call.inputs.index(value)]
                if logged.summary is not None:
                    return replace(_spec(value), summary=logged.summary)
        return _spec(value)

    def members(self) -> list[Signature]:
        calls = sorted(self.calls, key=lambda call: call.serial)
        signatures = (call.site.signature for call in calls if call.site is not None)
        return [signature for signature in signatures if launches_kernel(signature.op)]

    def accumulations(self) -> int:
        """How many additions its backward pass needs, for the tensors that it uses twice."""
        uses = [node for call in self.calls for node in call.inputs if node.requires_grad]
        return len(uses) - len(set(uses))


def _spec(node: Node) -> TensorSpec:
    offset = node.offset * node.dtype.itemsize % 16
    return TensorSpec(node.shape, short_dtype(str(node.dtype)), node.strides, node.device, offset)
