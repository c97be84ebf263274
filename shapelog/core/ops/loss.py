"""Loss functions."""

from shapelog.core.ops.arguments import Arguments
from shapelog.core.ops.family import Family
from shapelog.core.ops.members import OpSet
from shapelog.core.ops.traffic import whole_tensors

_PICKS_TARGETS = OpSet("nll_loss nll_loss_* nll_loss2d*")


def _bytes(args: Arguments) -> int:
    if args.op not in _PICKS_TARGETS:
        return whole_tensors(args)
    targets = args.tensor("target").numel
    return whole_tensors(args, {"self": targets, "weight": targets})


LOSS = Family("loss", OpSet("*_loss *_loss_* *_loss2d_* binary_cross_entropy*"), bytes=_bytes)
