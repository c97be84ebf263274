"""In a worker: rebuild one signature, run it, and hold its outputs against the log."""

from typing import Any

import torch

from shapelog._torch.error_wordings import (
    card_lacks_op,
    is_device_limit,
    lacks_gpu,
    lacks_meta_kernel,
)
from shapelog._torch.internals import PythonOp
from shapelog._util.errors import first_line
from shapelog.capture.infer import depends_on_values, infer
from shapelog.capture.infer.meta import FollowingRules
from shapelog.capture.infer.values import reads_values
from shapelog.capture.recorder.describe import describe_outputs
from shapelog.core.ops import family_of
from shapelog.core.ops.outputs import is_defined
from shapelog.core.ops.triton import is_launch
from shapelog.core.signature import Signature, TensorSpec, Value, tensors_in
from shapelog.rebuild.call import InvalidInputs, op_of, rebuild
from shapelog.rebuild.devices import lacks_kernel
from shapelog.rebuild.resolve import CannotRebuild
from shapelog.rebuild.triton_op import InductorOp, TritonOp
from shapelog.rebuild.verify import collectives


def check(
    signature: Signature, device: str, max_bytes: float, too_costly: str | None
) -> tuple[str, str | None]:
    """The status, and the reason for any but `ran`."""
    try:
        if signature.op in collectives.FUNCTIONAL:
            mismatch = _mismatch(signature, collectives.outputs(signature), False)
            return ("failed", mismatch) if mismatch else ("shape-only", "needs a process group")
        if isinstance(op_of(signature), InductorOp):
            rebuild(signature, "meta")
            return "shape-only", "only its tensors can be made, as a log holds no code"
        reason = too_costly or _over_size(signature, max_bytes)
        if reason is None:
            status, reason = _run(signature, device)
            if status != "shape-only":
                return status, reason
        return _check_shapes(signature, reason)
    except CannotRebuild as refusal:
        return "skipped", str(refusal)
    except InvalidInputs as error:
        return "failed", str(error)


def _over_size(signature: Signature, max_bytes: float) -> str | None:
    size = signature.footprint
    # An import may not say what comes out.
    if size <= max_bytes and not signature.outputs and not is_launch(signature.op):
        try:
            size += sum(t.extent * t.itemsize for t in tensors_in(_inferred(signature)))
        except (RuntimeError, AssertionError, InvalidInputs):  # as meta kernels refuse
            return None  # running it will tell
    return f"takes {size:,} bytes, over --max-bytes" if size > max_bytes else None


def _run(signature: Signature, device: str) -> tuple[str, str | None]:
    moved = signature.device != device and not signature.host_side
    op = op_of(signature)
    if (moved or isinstance(op, TritonOp)) and lacks_kernel(op, device):
        return "shape-only", f"needs {signature.device}"
    try:
        call = rebuild(signature, device)
        outputs = describe_outputs(call.run())
        if device == "cuda":
            torch.cuda.synchronize()
    except torch.OutOfMemoryError:
        return "shape-only", f"does not fit in the {device} device's memory"
    except Exception as error:  # torch's checks also raise ValueError, and Triton its own kinds
        if device == "cuda" and card_lacks_op(error):
            return "skipped", f"this GPU cannot run it: {first_line(error, 160)}"
        if device == "cpu" and lacks_gpu(error):
            return "shape-only", "needs cuda"
        if moved and is_device_limit(error):
            return "shape-only", f"needs {signature.device}: {first_line(error, 120)}"
        raise
    any_size = not isinstance(op, PythonOp) and depends_on_values(op, call.arguments)
    mismatch = _mismatch(signature, outputs, any_size)
    if mismatch and moved and _same_first_output(signature, outputs):
        # Each device's kernel saves its side results in its own way, so ask the recorded one's.
        mismatch = _mismatch(signature, _inferred(signature), False)
    return ("failed", mismatch) if mismatch else ("ran", None)


def _same_first_output(signature: Signature, outputs: tuple[Value, ...]) -> bool:
    return len(outputs) > 1 and _forms(signature.outputs[:1], False) == _forms(outputs[:1], False)


def _inferred(signature: Signature) -> tuple[Value, ...]:
    call = rebuild(signature, "meta")
    if isinstance(call.op, TritonOp):
        raise CannotRebuild("a Triton kernel is verified only by running it, which needs cuda")
    if isinstance(call.op, PythonOp) or family_of(signature.op) == "view" or call.op.is_view:
        with FollowingRules():
            return describe_outputs(call.run())
    return describe_outputs(infer(call.op, call.arguments, signature.device))


def _check_shapes(signature: Signature, reason: str | None) -> tuple[str, str | None]:
    try:
        mismatch = _mismatch(signature, _inferred(signature), False)
    except CannotRebuild:
        raise
    except Exception as error:  # meta kernels are Python, and raise all kinds
        op = op_of(signature)
        needs_values = isinstance(error, InvalidInputs)
        needs_values |= not isinstance(op, PythonOp) and reads_values(op)
        if needs_values or lacks_meta_kernel(error):
            return "skipped", f"{reason}, and its shapes cannot be checked without running it"
        return "failed", f"{type(error).__name__}: {first_line(error)}"
    return ("failed", mismatch) if mismatch else ("shape-only", reason)


def _forms(outputs: tuple[Value, ...], any_size: bool) -> list[Any]:
    return [(t.dtype, len(t.shape) if any_size else t.shape) for t in tensors_in(outputs)]


def _mismatch(signature: Signature, outputs: tuple[Value, ...], any_size: bool) -> str | None:
    """A kernel may or may not return a gradient that nobody asked for, so a logged None is free."""
    if signature.outputs and len(signature.outputs) != len(outputs):
        return f"it gave {len(outputs)} outputs, and the log has {len(signature.outputs)}"
    for index, (logged, found) in enumerate(zip(signature.outputs, outputs, strict=False)):
        if logged is None or not is_defined(signature, index):
            continue
        if _forms((logged,), any_size) != _forms((found,), any_size):
            return f"output {index} is {_text(found)}, and the log has {_text(logged)}"
    return None


def _text(value: Value) -> str:
    tensors: list[TensorSpec] = list(tensors_in(value))
    return ", ".join(f"{t.dtype}{list(t.shape)}" for t in tensors[:4]) or "no tensor"
