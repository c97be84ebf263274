"""`activation(gate) * up`: SwiGLU and GeGLU."""

from collections.abc import Callable

from shapelog.capture.patterns.formula import computes, gelu, operands, results, sigmoid, sources
from shapelog.capture.patterns.graph import NOISE, Node, TracedCall, after_cast, before_upcast
from shapelog.capture.patterns.match import Match, PatternRule

_FORMULAS: dict[str, Callable[[float, float], float]] = {
    "silu": lambda gate, up: gate * sigmoid(gate) * up,
    "gelu": lambda gate, up: gelu(gate) * up,
    "gelu_tanh": lambda gate, up: gelu(gate, "tanh") * up,
}
_POINTS = ((0.7, 1.3), (-1.5, -0.4), (2.5, 0.6))


def _match(call: TracedCall) -> Match | None:
    for gate in dict.fromkeys(map(before_upcast, sources(call.args[0]))):
        for output, other in results(call.outputs[0], [gate]):
            if other is None or not _is_activation(up := before_upcast(other), gate):
                continue
            for name, formula in _FORMULAS.items():
                if output.shape == gate.shape and computes(output, [gate, up], formula, _POINTS):
                    keywords = {} if name == "silu" else {"activation": name}
                    return Match(after_cast(output, gate.dtype), {"gate": gate, "up": up}, keywords)
    return None


def _is_activation(up: Node, gate: Node) -> bool:
    """Not a mask or a broadcast scale, nor the noise that dropout multiplies by on a CPU."""
    dims = zip(up.shape, up.strides, strict=True)
    if up.shape != gate.shape or any(size > 1 and stride == 0 for size, stride in dims):
        return False
    source = up
    while len(operands(source)) == 1:
        [source] = operands(source)
    return source.dtype.is_floating_point and source.function != NOISE


PATTERN = PatternRule("fused.glu", ("silu", "gelu", "sigmoid", "tanh", "erf", "exp"), _match)
