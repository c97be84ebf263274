"""Ops over lists of tensors, which optimizers use."""

from shapelog.core.ops.arguments import Arguments, Unknown
from shapelog.core.ops.family import Family
from shapelog.core.ops.members import OpSet
from shapelog.core.ops.traffic import is_in_place, whole_tensors
from shapelog.core.signature import TensorSpec, tensors_in

# What a fused optimizer updates, besides the parameters.
_STATE = ("exp_avgs", "exp_avg_sqs", "max_exp_avg_sqs", "momentum_buffer_list", "state_sums")


def _bytes(args: Arguments) -> int:
    if not isinstance(args.get("self", "tensors", default=()), tuple | TensorSpec):
        raise Unknown("self")  # a trace leaves long lists out
    if not is_in_place(args.op):
        return whole_tensors(args)
    updated = ["self", *_STATE]
    if args.get("grad_scale") is not None:  # it stores the unscaled gradients
        updated.append("grads")
    read = {"momentum_buffer_list": 0} if args.get("is_first_step") is True else {}
    return whole_tensors(args, read, tensors_in(tuple(map(args.get, updated))))


FOREACH = Family(
    "foreach",
    OpSet("_foreach_* _fused_adam* _fused_sgd _fused_adagrad _amp_foreach_*"),
    bytes=_bytes,
)
