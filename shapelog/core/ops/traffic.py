"""The least memory traffic of a call: what it must read, once, and what it must write, once."""

import math
from collections.abc import Iterable, Mapping

from shapelog.core.ops import traits
from shapelog.core.ops.arguments import Arguments, Unknown
from shapelog.core.signature import DTYPES, TensorSpec, tensors_in

_SELF_UNREAD = (traits.OVERWRITES_SELF, traits.READS_ONLY_LAYOUT, traits.READS_ONLY_SIZES)


def whole_tensors(
    args: Arguments,
    read: Mapping[str, int] | None = None,
    written: Iterable[TensorSpec] | None = None,
) -> int:
    """Every input is read and every output written, unless the op's traits say otherwise.

    `read` gives the elements read of arguments that are used in part or not at all, and `written`
    takes the place of the outputs.
    """
    inputs = list(args.signature.inputs)
    outputs = args.signature.output_tensors
    if args.op in traits.OUT_VARIANTS:
        first_out = max(len(inputs) - max(len(args.signature.outputs), 1), 0)
        outputs = outputs or tuple(tensors_in(tuple(value for _, value in inputs[first_out:])))
        del inputs[first_out:]
    elif not outputs and is_in_place(args.op):
        outputs = tuple(tensors_in(args.get("self")))
    if written is None and not outputs:  # an import that lost them, or an op that mutates
        raise Unknown("outputs")

    limits = dict(read or {})
    if any(args.op in trait for trait in _SELF_UNREAD):
        limits["self"] = 0
    if inputs and args.op in traits.GATHERS:
        limits[inputs[0][0]] = sum(output.numel for output in outputs)

    total = sum(map(stored_bytes, outputs if written is None else written))
    for name, value in inputs:
        for tensor in tensors_in(value):
            if tensor.same_as is None:
                total += stored_bytes(tensor, limits.get(name))
    return total


def is_in_place(op: str) -> bool:
    packet = ".".join(op.split(".")[:2])
    return packet.endswith("_") and not packet.endswith("__")


def stored_bytes(tensor: TensorSpec, most_elements: int | None = None) -> int:
    """Elements that a broadcast or overlapping windows repeat count once."""
    if tensor.strides is None or tensor.dtype not in DTYPES:
        raise Unknown("layout")
    dims = zip(tensor.shape, tensor.strides, strict=True)
    elements = min(math.prod(size for size, stride in dims if stride), tensor.extent)
    if most_elements is not None:
        elements = min(elements, most_elements)
    return elements * tensor.itemsize
