"""Copies, casts and concatenations, with those that FSDP makes around its collectives."""

from shapelog.core.ops.arguments import Arguments
from shapelog.core.ops.family import Family
from shapelog.core.ops.members import OpSet
from shapelog.core.ops.traffic import stored_bytes, whole_tensors
from shapelog.core.signature import tensors_in

FSDP_COPIES = OpSet("fsdp::chunk_cat fsdp::split_with_sizes_copy fsdp::all_gather_copy_in")


def _bytes(args: Arguments) -> int:
    if args.op not in FSDP_COPIES:
        return whole_tensors(args)
    read = list(tensors_in(args.signature.inputs[0][1]))
    # What it writes to may be the whole group's buffer, of which it fills only this rank's part.
    target = args.signature.input_tensors[-1]
    return sum(stored_bytes(tensor) + tensor.numel * target.itemsize for tensor in read)


COPY = Family(
    "copy",
    OpSet(
        """copy _to_copy clone cat stack repeat flip roll *_pad_nd *_pad?d* tril triu im2col col2im
        pixel_*shuffle *_copy _local_scalar_dense unfold_backward diagonal_backward
        _cudnn_rnn_flatten_weight fsdp::chunk_cat fsdp::split_with_sizes_copy
        fsdp::all_gather_copy_in"""
    ),
    bytes=_bytes,
)
