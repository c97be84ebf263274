"""A call that writes its result to `out`, as the one that returns a new tensor."""

from dataclasses import replace

from shapelog._torch import internals
from shapelog.core.ops import packet_of
from shapelog.core.signature import Signature, TensorSpec
from shapelog.rebuild.resolve import find_op, overloads_of


def without_out(signature: Signature) -> Signature:
    """Unchanged unless `out` is like a new tensor, and the op has an overload without it."""
    out = signature.arguments.get("out")
    if not isinstance(out, TensorSpec) or not out.is_contiguous or out.same_as is not None:
        return signature
    inputs = tuple((name, value) for name, value in signature.inputs if name != "out")
    own = find_op(signature.op)
    wanted = own and [(p.name, p.type) for p in internals.parameters(own) if p.name != "out"]
    for op in overloads_of(packet_of(signature.op)):
        if [(p.name, p.type) for p in internals.parameters(op)] == wanted:
            return replace(signature, op=str(op), inputs=inputs)
    return signature
