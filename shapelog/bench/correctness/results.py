"""Naming what a call returned, and saying which of its results a kernel must give."""

from typing import Any

from torch import Tensor

from shapelog._torch import internals
from shapelog.bench.correctness import attention
from shapelog.bench.correctness.memory import flattened
from shapelog.core.ops import family_of, traits
from shapelog.core.ops.gemm import GROUPED
from shapelog.core.ops.members import OpSet
from shapelog.core.ops.outputs import is_defined, is_portable
from shapelog.core.signature import Signature, TensorSpec
from shapelog.rebuild.attention import (
    is_plain,
)
from shapelog.rebuild.bound import Call

Values = dict[str, Any]  # tensors and numbers, by how a message names them

# After their first output, these return only what they save for their backward pass.
_SAVE_STATISTICS = OpSet(
    """native_layer_norm native_group_norm native_batch_norm _native_batch_norm_legit
    _native_batch_norm_legit_no_training _batch_norm_with_update _batch_norm_no_update
    cudnn_batch_norm miopen_batch_norm _fused_rms_norm _weight_norm_interface nll_loss_forward
    nll_loss2d_forward multilabel_margin_loss_forward"""
)
# So do these, but each kernel saves something else, so there is nothing to compare.
_SAVE_PRIVATELY = OpSet("_embedding_bag _embedding_bag_forward_only log_sigmoid_forward _ctc_loss")
_INFERENCE_NORMS = OpSet("_native_batch_norm_legit_no_training _batch_norm_no_update")


def output_name(index: int) -> str:
    return f"output {index}"


def named_outputs(signature: Signature, call: Call, result: Any) -> Values:
    """Those that mean something. An argument that is handed back counts among the inputs."""
    returns = internals.returned_arguments(call.op)
    values = result if isinstance(result, tuple | list) and len(returns) > 1 else (result,)
    named = {}
    for index, (value, argument) in enumerate(zip(values, returns, strict=False)):
        if argument is None and _is_comparable(signature, index):
            named[output_name(index)] = value
    if attention.saves_logsumexp(signature) and len(values) > 1:
        logsumexp = values[1]
        if type(logsumexp) is Tensor and logsumexp.numel() and is_plain(call):
            named[output_name(1)] = attention.unpadded_logsumexp(call, logsumexp)
    return dict(flattened(named))


def without_unused_rows(call: Call, values: Values) -> Values:
    """A grouped product leaves whatever lies past its last group unwritten."""
    ends, out = call.arguments.get("offs"), values.get(output_name(0))
    if call.op not in GROUPED or ends is None or not isinstance(out, Tensor) or out.dim() != 2:
        return values
    dim = 0 if call.arguments["self"].dim() == 2 else 1
    used = int(ends[-1]) if len(ends) else 0
    return values | {output_name(0): out.narrow(dim, 0, used)} if used < out.size(dim) else values


def _is_comparable(signature: Signature, index: int) -> bool:
    if index > 0 and (signature.op in _SAVE_PRIVATELY or _saves_nothing(signature)):
        return False
    return is_defined(signature, index) and is_portable(signature, index)


def _saves_nothing(signature: Signature) -> bool:
    """Outside training, batch norm's statistics are empty on one device and copies on another."""
    is_inference = signature.arguments.get("training") is False or signature.op in _INFERENCE_NORMS
    return is_inference and family_of(signature.op) == "norm"


def statistics(signature: Signature) -> set[str]:
    """The outputs that a kernel may leave out, at the price of a partial check."""
    if attention.saves_logsumexp(signature):
        return {output_name(1)}
    if signature.op not in _SAVE_STATISTICS or signature.op in traits.OUT_VARIANTS:
        return set()
    count = 2 if "loss" in signature.op else len(signature.outputs) or 3
    return {output_name(index) for index in range(1, count) if _is_comparable(signature, index)}


def logged_outputs(signature: Signature) -> dict[str, TensorSpec]:
    named = flattened({output_name(index): value for index, value in enumerate(signature.outputs)})
    return {name: spec for name, spec in named if isinstance(spec, TensorSpec)}


def form(value: Any) -> str:
    if not isinstance(value, Tensor):
        return "missing" if value is None else type(value).__name__
    return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)} on {value.device.type}"


def needed_outputs(signature: Signature) -> list[str]:
    """Those of the logged tensors that a right kernel must return."""
    named = {
        output_name(n): o for n, o in enumerate(signature.outputs) if _is_comparable(signature, n)
    }
    tensors = (name for name, value in flattened(named) if isinstance(value, TensorSpec))
    return [name for name in tensors if name not in statistics(signature)]
