"""Working out the outputs that an imported call lacks, so that its bytes are known."""

import warnings
from dataclasses import replace

from shapelog._torch import internals
from shapelog.capture.infer import depends_on_values, infer
from shapelog.capture.recorder.describe import describe_outputs
from shapelog.core.ops import family_of
from shapelog.core.run import Entry
from shapelog.core.signature import Opaque, Signature, Symbol, TensorSpec, Value
from shapelog.rebuild.call import rebuild
from shapelog.rebuild.resolve import find_op

INFERRED, UNKNOWN = "inferred", "outputs"  # caveats
# In these families, no number that scales or bounds the values bears on a result's layout.
_SHAPED_BY_TENSORS = ("pointwise", "gemm", "norm")
_MAX_PIECES = 1 << 16


def with_outputs(entry: Entry) -> Entry:
    """The entry with a caveat that says whether they were inferred, or stay unknown."""
    signature = entry.signature
    if signature.outputs or {INFERRED, UNKNOWN} & set(entry.caveats):
        return entry
    op = find_op(signature.op)
    if op is not None and not internals.returned_arguments(op):  # it returns nothing
        return entry
    outputs = _inferred(signature, op) if op is not None and op.namespace == "aten" else ()
    caveats = tuple(sorted({*entry.caveats, INFERRED if outputs else UNKNOWN}))
    return replace(entry, signature=replace(signature, outputs=outputs), caveats=caveats)


def _inferred(signature: Signature, op: internals.OpOverload) -> tuple[Value, ...]:
    if _has_too_many_pieces(signature, op):
        return ()
    try:
        with warnings.catch_warnings(action="ignore"), internals.without_modes():
            call = rebuild(_with_stand_ins(signature, op), "meta")
            if depends_on_values(op, call.arguments):
                return ()
            is_view = op.is_view or family_of(signature.op) == "view"
            result = call.run() if is_view else infer(op, call.arguments, signature.device)
    except Exception:  # meta kernels are Python, and refuse a call with errors of all kinds
        return ()
    asked = signature.arguments.get("device")
    device = asked.name if isinstance(asked, Symbol) else signature.device
    return tuple(_placed(output, device) for output in describe_outputs(result))


def _has_too_many_pieces(signature: Signature, op: internals.OpOverload) -> bool:
    """Each piece of a split takes memory, even as a meta tensor."""
    whole, dim = signature.arguments.get("self"), signature.arguments.get("dim")
    is_cut = any(word in op.name() for word in ("unbind", "split"))
    if not (is_cut and isinstance(whole, TensorSpec) and isinstance(dim, int)):
        return False
    length = whole.shape[dim] if -len(whole.shape) <= dim < len(whole.shape) else 0
    piece = signature.arguments.get("split_size", 1)
    if "split_sizes" in signature.arguments or not isinstance(piece, int):
        return False
    return length > _MAX_PIECES * max(piece, 1)


def _with_stand_ins(signature: Signature, op: internals.OpOverload) -> Signature:
    """Traces from before torch 2.1 hold no numbers, not even the `alpha` of an addition."""
    if family_of(signature.op) not in _SHAPED_BY_TENSORS:
        return signature
    numbers = {p.name for p in internals.parameters(op) if p.type in ("number", "float")}
    inputs = tuple(
        (name, 1 if name in numbers and isinstance(value, Opaque) else value)
        for name, value in signature.inputs
    )
    return replace(signature, inputs=inputs)


def _placed(value: Value, device: str) -> Value:
    if isinstance(value, tuple):
        return tuple(_placed(item, device) for item in value)
    return replace(value, device=device) if isinstance(value, TensorSpec) else value
