"""Rotary embedding: each pair of a head's elements is rotated by its own angle.

Element `i` is paired with `i + width / 2`, or if `interleaved` with its neighbour.
"""

import itertools
from dataclasses import replace

from shapelog.capture.patterns.formula import computes, is_copy, operands, results
from shapelog.capture.patterns.graph import (
    Node,
    TracedCall,
    after_cast,
    before_upcast,
    made_up,
    reshaped,
    viewed,
)
from shapelog.capture.patterns.halves import whole_of
from shapelog.capture.patterns.match import Match, PatternRule

_POINTS = ((0.7, 1.3, 0.4, -1.9), (-0.3, 2.1, -1.7, 0.6))


def _match(call: TracedCall) -> Match | None:
    if call.function == "view_as_complex":
        return _as_complex_product(call)
    pieces, joined = call.args[0], call.outputs[0]
    if len(pieces) != 2 or not joined.is_last_dim(call.argument(1, 0)):
        return None
    return _from_rotated_halves(joined, *pieces) or _from_two_results(joined, *pieces)


def _from_rotated_halves(joined: Node, left: Node, right: Node) -> Match | None:
    """`x * cos + join(-second, first) * sin`"""
    negated = _uncopied(left)
    if negated.function != "neg" or (found := _paired(right, negated.args[0])) is None:
        return None
    x, interleaved = found
    rotated = reshaped(joined, x.shape)
    if rotated is None or interleaved != (joined.function == "stack"):
        return None
    for product, sin in results(rotated, [rotated]):
        if sin is None:
            continue
        for output in (call.outputs[0] for call in product.users if call.function == "add"):
            for cos in _factors(output):
                variables = [x, cos, rotated, before_upcast(sin)]
                if computes(output, variables, lambda a, c, b, s: a * c + b * s, _POINTS):
                    return _found(output, x, cos, variables[3], interleaved)
    return None


def _from_two_results(joined: Node, left: Node, right: Node) -> Match | None:
    """`join(first * cos - second * sin, second * cos + first * sin)`"""
    factors = _factors(left)
    for variables in itertools.permutations(factors) if len(factors) == 4 else ():
        first, second, cos, sin = variables
        if (found := _paired(first, second)) is None:
            continue
        x, interleaved = found
        output = reshaped(joined, x.shape)
        is_rotation = computes(left, variables, lambda a, b, c, s: a * c - b * s, _POINTS)
        is_rotation &= computes(right, variables, lambda a, b, c, s: b * c + a * s, _POINTS)
        if output is None or not is_rotation or (joined.function == "stack" and not interleaved):
            continue
        match = _found(output, x, cos, sin, interleaved)
        if interleaved and joined.function == "cat":  # as DeepSeek does
            return replace(match, keywords={**match.keywords, "deinterleave": True})
        return match
    return None


def _as_complex_product(call: TracedCall) -> Match | None:
    """`view_as_real(view_as_complex(pairs) * turns)`, for which `turns` is given in two parts."""
    pairs, numbers = call.args[0], call.outputs[0]
    shape = (*pairs.shape[:-2], 2 * pairs.shape[-2]) if len(pairs.shape) > 1 else None
    copied = before_upcast(pairs)
    copied = copied.args[0] if copied.function == "clone" else copied
    x = next((before_upcast(node) for node in viewed(copied) if node.shape == shape), None)
    if x is None:
        return None
    for product in (user for user in numbers.users if user.function == "mul"):
        turns = [node for node in product.inputs if node is not numbers and node.dtype.is_complex]
        reals = (u.outputs[0] for u in product.outputs[0].users if u.function == "view_as_real")
        output = next(filter(None, (reshaped(real, x.shape) for real in reals)), None)
        if turns and output is not None and not turns[0].requires_grad:
            cos, sin = (replace(turns[0], dtype=pairs.dtype, call=None, users=[]) for _ in "cs")
            rewired = {turns[0]: made_up("complex", turns[0], cos, sin)}
            return replace(_found(output, x, cos, sin, True), rewired=rewired)
    return None


def _factors(total: Node) -> list[Node]:
    """The tensors in `a * b ± c * d`."""
    found: list[Node] = []
    for term in operands(_original(total)):
        term = _original(term)
        found += map(before_upcast, operands(term) if term.function == "mul" else ())
    return list(dict.fromkeys(found))


def _original(node: Node) -> Node:
    while is_copy(node):
        node = node.args[0]
    return node


def _uncopied(node: Node) -> Node:
    while node.function in ("to", "clone"):
        node = node.args[0]
    return node


def _paired(first: Node, second: Node) -> tuple[Node, bool] | None:
    """The tensor whose last dimension these two views share out, and whether they alternate."""
    first, second = _uncopied(first), _uncopied(second)
    if (found := whole_of(first, second)) is None:
        return None
    whole, interleaved = found
    others = list(viewed(second))
    for x in viewed(first):
        if x in others and (x.shape, x.offset) == (whole.shape, whole.offset):
            dims = zip(x.shape, x.strides, whole.strides, strict=True)
            if all(size == 1 or found == wanted for size, found, wanted in dims):
                return before_upcast(x), interleaved
    return None


def _found(output: Node, x: Node, cos: Node, sin: Node, interleaved: bool) -> Match:
    keywords = {"interleaved": True} if interleaved else {}
    return Match(after_cast(output, x.dtype), {"x": x, "cos": cos, "sin": sin}, keywords)


PATTERN = PatternRule("fused.rope", ("cat", "stack", "view_as_complex"), _match)
