"""Reading an op's device time from the profiler's tree of events."""

from typing import Any


def is_op(event: Any) -> bool:
    """As against a call of the CUDA runtime, or a record of CUPTI's own overhead."""
    return "::" in event.name or event.is_user_annotation


def device_microseconds(event: Any) -> float:
    """The kernels of an event and of all that is nested in it, each counted once.

    `device_time_total` will not do. Some releases of torch also give an op's kernels to any record
    of overhead inside it, such as the request for a buffer that comes with a session's first one.
    """
    own = sum(kernel.duration for kernel in event.kernels) if is_op(event) else 0.0
    return own + sum(map(device_microseconds, event.cpu_children))


def op_inside(label: Any) -> Any:
    """The op's own event, without our time in the range around it."""
    return next(filter(is_op, reversed(label.cpu_children)), label)
