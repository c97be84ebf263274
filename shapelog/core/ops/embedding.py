"""Looking rows up in a table, and the gradients of that."""

from shapelog.core.ops.arguments import Arguments
from shapelog.core.ops.family import Family
from shapelog.core.ops.members import OpSet
from shapelog.core.ops.traffic import stored_bytes, whole_tensors

_RENORMALISES = OpSet("embedding_renorm_")


def _bytes(args: Arguments) -> int:
    if not args.has("weight") and args.op not in _RENORMALISES:
        return whole_tensors(args)
    table = args.tensor("weight", "self", min_dims=1)
    looked_up = args.tensor("indices").numel * table.shape[-1]
    if args.op in _RENORMALISES:
        return whole_tensors(args, {"self": looked_up}, ()) + stored_bytes(table, looked_up)
    return whole_tensors(args, {"weight": looked_up})


EMBEDDING = Family("embedding", OpSet("*embedding*"), bytes=_bytes)
