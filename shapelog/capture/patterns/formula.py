"""What pointwise calls compute, found by running them on single numbers.

So a pattern states its result, and is found however a model spells it.
"""

import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from shapelog.capture.patterns.graph import Node

_MOST_DEPTH = 14  # the tanh form of GELU, written out, is 9 calls deep
_MOST_NODES = 32


def gelu(x: float, approximate: str = "none") -> float:
    if approximate == "tanh":
        return x / 2 * (1 + math.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
    return x / 2 * (1 + math.erf(x / math.sqrt(2)))


def sigmoid(x: float) -> float:
    return 1 / (1 + math.exp(-x))


_FUNCTIONS: dict[str | None, Callable[..., float]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "neg": operator.neg,
    "pow": math.pow,
    "sqrt": math.sqrt,
    "exp": math.exp,
    "tanh": math.tanh,
    "erf": math.erf,
    "rsqrt": lambda x: 1 / math.sqrt(x),
    "reciprocal": lambda x: 1 / x,
    "sigmoid": sigmoid,
    "silu": lambda x: x * sigmoid(x),
    "gelu": gelu,
}


def is_copy(node: Node) -> bool:
    """Whether it has the values of the node that it was made from, broadcast at most."""
    if node.function in ("unsqueeze", "reshape"):
        return _without_ones(node.shape) == _without_ones(node.args[0].shape)
    if node.function == "to":
        return node.dtype.is_floating_point
    return node.function in ("clone", "expand")


def _without_ones(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]


def operands(node: Node) -> list[Node]:
    """What it is a pointwise function of; nothing if it is none."""
    if node.call is not None and (node.function in _FUNCTIONS or is_copy(node)):
        return node.call.inputs
    return []


def sources(node: Node) -> Iterator[Node]:
    """The node and all that it is a pointwise function of, the nearest first."""
    found = [node]
    for source in found:
        yield source
        if len(found) < _MOST_NODES:
            found += [operand for operand in operands(source) if operand not in found]


def evaluate(node: Node, numbers: Mapping[Node, float]) -> float:
    """NaN if it depends on any other tensor."""
    known = dict(numbers)

    def value(item: Any, depth: int) -> Any:
        if not isinstance(item, Node):
            return item
        if item not in known:
            if item.call is None or not operands(item) or depth > _MOST_DEPTH:
                return math.nan
            args = [value(arg, depth + 1) for arg in item.args]
            known[item] = _apply(item, args, item.call.kwargs)
        return known[item]

    return value(node, 0)


def _apply(node: Node, args: list[Any], kwargs: dict[str, Any]) -> float:
    if node.function not in _FUNCTIONS:
        return args[0]
    try:
        return _FUNCTIONS[node.function](*args, **kwargs)
    except (ArithmeticError, ValueError, TypeError):  # out of its domain, or complex
        return math.nan


def computes(
    node: Node,
    variables: Sequence[Node],
    formula: Callable[..., float],
    points: Sequence[Sequence[float]],
) -> bool:
    """Whether it equals `formula` of the variables at each point, to the digits that models use."""
    return all(
        math.isclose(
            evaluate(node, dict(zip(variables, point, strict=True))), formula(*point), rel_tol=2e-5
        )
        for point in points
    )


def results(start: Node, known: Sequence[Node]) -> Iterator[tuple[Node, Node | None]]:
    """The pointwise functions of `start` that use the `known` nodes, and at most one other.

    Each comes with that other tensor. Casts and copies are passed through, and are no results.
    """
    others_of: dict[Node, set[Node] | None] = {node: set() for node in known}

    def others(node: Node, depth: int = 0) -> set[Node] | None:
        """None if it does not depend on the known nodes."""
        if node not in others_of:
            inputs = operands(node) if depth < _MOST_DEPTH else []
            found = [others(operand, depth + 1) for operand in inputs]
            others_of[node] = None
            if any(part is not None for part in found):
                pairs = zip(inputs, found, strict=True)
                others_of[node] = set().union(*({n} if part is None else part for n, part in pairs))
        return others_of[node]

    reached = [start]
    for node in reached:
        unknown = others(node) or set()
        if len(unknown) > 1:
            continue
        if not is_copy(node):
            yield node, next(iter(unknown), None)
        for call in node.users:
            output = call.outputs[0] if call.outputs else node
            if output not in reached and operands(output) and len(reached) < _MOST_NODES:
                reached.append(output)
