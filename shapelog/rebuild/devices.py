"""What one device can run of the calls that another recorded."""

import torch

from shapelog._torch import internals

_ANY_DEVICE = (
    "CompositeExplicitAutograd",
    "CompositeExplicitAutogradNonFunctional",
    "CompositeImplicitAutograd",
)


def lacks_kernel(op: internals.Op, device: str) -> bool:
    """Whether the op cannot run on this type of device at all."""
    if isinstance(op, internals.PythonOp):
        return not op.runs_on(device)
    keys = (device.upper(), f"Sparse{device.upper()}", *_ANY_DEVICE)
    return not any(internals.has_kernel(op, key) for key in keys)


def is_out_of_memory(error: BaseException) -> bool:
    """On any device. The CPU's allocator raises a plain RuntimeError."""
    is_typed = isinstance(error, torch.OutOfMemoryError | MemoryError)
    return is_typed or "DefaultCPUAllocator" in str(error)
