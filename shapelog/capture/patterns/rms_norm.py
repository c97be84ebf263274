"""`x / sqrt(mean(x²) + eps) * (offset + weight)`, over the last dimension."""

import math
from collections.abc import Callable

import torch

from shapelog.capture.patterns.formula import computes, operands, results, sources
from shapelog.capture.patterns.graph import Node, TracedCall, after_cast, before_upcast, viewed
from shapelog.capture.patterns.match import Match, PatternRule

# Of x, the mean square and the weight. A small mean square tells where eps is added.
_POINTS = ((0.7, 1.3, 0.4), (-0.3, 1e-7, -1.7))
_PAIRS = [(x, weight) for x, _, weight in _POINTS]


def _match(call: TracedCall) -> Match | None:
    if call.function == "rms_norm":
        return _whole(call)
    if (found := _mean_square(call)) is None:
        return None
    x, reduced, as_reduced = found
    if _is_centred(x):  # which makes it a LayerNorm
        return None
    best = None
    for output, scale in results(reduced, [x, reduced]):
        if output.shape == x.shape and (best is None or scale is not None):
            best = _written_out(output, x, reduced, as_reduced, scale) or best
        if best is not None and best.arguments["weight"] is not None:
            break
    return best


def _whole(call: TracedCall) -> Match | None:
    """`F.rms_norm`, which is one op on a GPU."""
    x, shape, weight, eps = (call.argument(position) for position in range(4))
    if len(shape) != 1:
        return None
    if eps is None:
        eps = torch.finfo(torch.promote_types(x.dtype, torch.float32)).eps
    x, output = before_upcast(x), call.outputs[0]
    if weight is None:  # the model may scale the result itself
        for scaled, scale in results(output, [output]):
            for weight, offset in _weights(scale, x):
                if computes(scaled, [output, weight], lambda y, w, c=offset: y * (c + w), _PAIRS):
                    return _found(scaled, x, weight, eps, offset)
        return _found(output, x, None, eps, 0.0)
    for source, offset in _weights(weight, x):
        if computes(weight, [source], lambda w, c=offset: c + w, [[0.4], [-1.7]]):
            return _found(output, x, source, eps, offset)
    return None


def _mean_square(call: TracedCall) -> tuple[Node, Node, Callable[[float], float]] | None:
    """x, the reduction of its squares, and what that holds for a given mean square."""
    source = call.args[0]
    is_norm = call.function == "linalg_vector_norm"
    if not source.shape or not source.is_last_dim(call.argument(2 if is_norm else 1)):
        return None
    width = source.shape[-1]
    reduced = call.outputs[0]
    if width < 2 or not source.dtype.is_floating_point:
        return None
    if is_norm and call.argument(1) == 2:
        return before_upcast(source), reduced, lambda mean: math.sqrt(mean * width)
    count = width if call.function == "sum" else 1
    for x in () if is_norm else map(before_upcast, sources(source)):
        if x.shape == source.shape and computes(source, [x], lambda a: a * a, [[0.7], [-1.9]]):
            return x, reduced, lambda mean: mean * count
    return None


def _is_centred(x: Node) -> bool:
    """Whether it is a sum or a difference with one number for each row, as `h - h.mean(-1)` is."""
    while x.function in ("to", "clone"):
        x = x.args[0]
    parts = operands(x) if x.function in ("sub", "add") else []
    stored = (source for part in parts for source in (part, *viewed(part)))
    return any(node.shape == (*x.shape[:-1], 1) for node in stored)


def _weights(scale: Node | None, x: Node) -> list[tuple[Node, float]]:
    """What the weight behind a scale may be, the earliest first, with each possible offset."""
    width = x.shape[-1]
    if scale is None or scale.shape[-1:] != (width,):
        return []
    nodes = [node for node in sources(scale) if math.prod(node.shape) == width]
    # A weight that was narrowed beforehand is the kernel's input as it is.
    nodes = [node for node in nodes if node is before_upcast(node)][::-1]
    return [(node, offset) for node in nodes for offset in (0.0, 1.0)]


def _written_out(
    output: Node, x: Node, reduced: Node, as_reduced: Callable[[float], float], scale: Node | None
) -> Match | None:
    if not any(node.shape == (*x.shape[:-1], 1) for node in sources(output)):
        return None  # the mean squares are broadcast along another dimension
    added = [arg for node in sources(output) if node.function == "add" for arg in node.args]
    constants = [float(arg) for arg in added if isinstance(arg, int | float)]
    points = [(a, as_reduced(mean), w, mean) for a, mean, w in _POINTS]
    unused = Node((), (), 0, x.dtype, x.device)
    for weight, offset in _weights(scale, x) if scale else [(None, 0.0)]:
        for eps in (*constants, *(constant / x.shape[-1] for constant in constants), 0.0):

            def norm(a: float, _: float, w: float, mean: float) -> float:
                return a / math.sqrt(mean + eps) * (offset + w if weight else 1)  # noqa: B023

            if eps >= 0 and computes(output, [x, reduced, weight or unused, unused], norm, points):
                return _found(output, x, weight, eps, offset)
    return None


def _found(output: Node, x: Node, weight: Node | None, eps: float, offset: float) -> Match:
    if math.isclose(eps, short := float(f"{eps:.3g}"), rel_tol=1e-7):  # torch rounded it to fp32
        eps = short
    arguments = {"x": x, "weight": weight, "eps": eps}
    return Match(after_cast(output, x.dtype), arguments, {"offset": offset} if offset else {})


PATTERN = PatternRule("fused.rms_norm", ("mean", "sum", "linalg_vector_norm", "rms_norm"), _match)
