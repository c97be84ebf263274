"""Calls that pass tensors between the ranks of a group.

A recorded one has the size of its group among its stored costs, as `ranks` and `nodes`.
"""

from shapelog.core.ops.arguments import Arguments, Unknown
from shapelog.core.ops.family import Family, Sizes
from shapelog.core.ops.members import OpSet
from shapelog.core.signature import tensors_in

_KINDS = {
    "all_reduce": ("allreduce", "all_reduce", "barrier"),
    "all_gather": ("allgather", "all_gather"),
    "reduce_scatter": ("reduce_scatter",),
    "all_to_all": ("alltoall", "all_to_all", "gather", "scatter"),
    "broadcast": ("broadcast", "reduce"),
    "point_to_point": ("send", "recv", "p2p"),
}
KINDS = tuple(_KINDS)


def kind_of(op: str) -> str:
    """The one of `KINDS` that moves its data alike."""
    return next((kind for kind, words in _KINDS.items() if any(w in op for w in words)), KINDS[0])


def _bytes(args: Arguments) -> int:
    """Those of the whole buffer, as nccl-tests counts them."""
    values = (*(value for _, value in args.signature.inputs), *args.signature.outputs)
    sizes = [sum(t.numel * t.itemsize for t in tensors_in(value)) for value in values]
    if not any(tensors_in(values)):
        raise Unknown("tensors")
    return max(sizes)


def _sizes(args: Arguments) -> Sizes:
    return {"ranks": args.integer("group_size")}


COLLECTIVE = Family(
    "collective",
    OpSet(
        """*c10d*::*reduce* *c10d*::*gather* *c10d*::*scatter* *c10d*::*all*to*all*
        *c10d*::broadcast* *c10d*::*send *c10d*::*recv* *c10d*::batch_p2p_ops c10d::barrier
        _dtensor::shard_dim_alltoall"""
    ),
    sizes=_sizes,
    bytes=_bytes,
)
