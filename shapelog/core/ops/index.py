"""Reading and writing the elements that indices or masks pick."""

import itertools
import math

from shapelog.core.ops.arguments import Arguments, Unknown
from shapelog.core.ops.family import Family
from shapelog.core.ops.members import OpSet
from shapelog.core.ops.traffic import is_in_place, stored_bytes, whole_tensors
from shapelog.core.signature import TensorSpec

_ACCUMULATES = OpSet("index_add_ index_reduce_ scatter_add_ scatter_reduce_ scatter_.*reduce")
# How much these touch depends on their tensors' values.
_DATA_DEPENDENT = OpSet("masked_scatter* masked_select searchsorted bucketize")


def _bytes(args: Arguments) -> int:
    if args.op in _DATA_DEPENDENT:
        raise Unknown("values")
    if not is_in_place(args.op):
        return whole_tensors(args)
    touched = _elements_written(args)
    accumulates = args.op in _ACCUMULATES or args.flag("accumulate")
    read = {"self": touched if accumulates else 0, "src": touched}
    return whole_tensors(args, read, ()) + stored_bytes(args.tensor("self"), touched)


def _elements_written(args: Arguments) -> int:
    target = args.tensor("self")
    if args.has("indices"):
        return _elements_indexed(target, args.get("indices"))
    if args.has("source"):
        return args.tensor("source").numel
    if "scatter" in args.op:
        return args.tensor("index").numel
    dim = args.integer("dim")
    if not -len(target.shape) <= dim < len(target.shape):
        raise Unknown("dim")
    return target.numel // max(target.shape[dim], 1) * args.tensor("index").numel


def _elements_indexed(target: TensorSpec, indices: object) -> int:
    """The size of `target[indices]`."""
    if not isinstance(indices, tuple):
        raise Unknown("indices")
    whole_dims, index_shapes = [], []
    for size, index in itertools.zip_longest(target.shape, indices[: len(target.shape)]):
        if index is None:
            whole_dims.append(size)
        elif isinstance(index, TensorSpec) and index.dtype not in ("b8", "u8"):
            index_shapes.append(index.shape[::-1])
        else:  # a mask
            raise Unknown("values")
    broadcast = map(max, itertools.zip_longest(*index_shapes, fillvalue=1))
    return math.prod(broadcast) * math.prod(whole_dims)


INDEX = Family(
    "index",
    OpSet(
        """index index_* _index_put_impl _unsafe_index* gather scatter scatter_* masked_scatter*
        masked_select take put nonzero* select_backward slice_backward *_scatter repeat_interleave
        searchsorted bucketize"""
    ),
    bytes=_bytes,
)
