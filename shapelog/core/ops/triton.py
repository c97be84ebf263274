"""Launches of Triton kernels, as `triton.KERNEL_NAME`. Their outputs are among their arguments."""

from shapelog.core.ops.arguments import Arguments, Unknown
from shapelog.core.ops.family import Family
from shapelog.core.ops.members import OpSet
from shapelog.core.ops.traffic import whole_tensors


def _bytes(args: Arguments) -> int:
    """Each tensor is taken to be read or written once."""
    if not args.signature.input_tensors:
        raise Unknown("tensors")
    return whole_tensors(args, written=())


TRITON = Family("triton", OpSet("triton::*"), bytes=_bytes)


def is_launch(op: str) -> bool:
    """Of the user's kernel or Inductor's. Unlike an op of such a library, it has no overload."""
    return op.startswith(("triton.", "inductor.")) and op.count(".") == 1
