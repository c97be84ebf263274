"""The outputs of collectives, which are never run: on meta tensors they reach no other process."""

from typing import Any

import torch

from shapelog._torch import distributed, internals
from shapelog.capture.recorder.describe import describe_outputs
from shapelog.core.ops.members import OpSet
from shapelog.core.signature import Signature, TensorSpec, Value
from shapelog.rebuild.resolve import CannotRebuild, find_op
from shapelog.rebuild.tensors import make_tensor

_NAMES = ("all_reduce", "all_gather_into_tensor", "reduce_scatter_tensor", "wait_tensor")
FUNCTIONAL = OpSet(" ".join(f"_c10d_functional::{name}" for name in _NAMES))


def outputs(signature: Signature) -> tuple[Value, ...]:
    def build(value: Value) -> Any:
        return make_tensor(value, torch.device("meta")) if isinstance(value, TensorSpec) else value

    distributed.register_meta_kernels()
    if (op := find_op(signature.op)) is None:
        raise CannotRebuild(f"torch {torch.__version__} has no {signature.op}")
    return describe_outputs(internals.call(op, {k: build(v) for k, v in signature.inputs}))
