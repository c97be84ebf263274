"""A GPU's clocks, through NVIDIA's bindings. Another interpreter may lack them."""

import functools
from typing import Any

from shapelog.bench.timers.device import Clocks

# NVML's bits for what lowers the clocks, whose names in the bindings have changed over time.
# Being idle, and clocks that were set, are not throttling.
_THROTTLE_REASONS = {
    0x04: "power cap",
    0x08: "hardware slowdown",
    0x10: "sync boost",
    0x20: "software thermal slowdown",
    0x40: "hardware thermal slowdown",
    0x80: "power brake",
}


@functools.cache
def _handle(uuid: str) -> Any:
    try:
        import pynvml
    except ImportError:
        return None
    try:
        pynvml.nvmlInit()
        return pynvml.nvmlDeviceGetHandleByUUID(uuid.encode())  # old bindings take only bytes
    except pynvml.NVMLError:  # there is no NVIDIA driver, or this is a slice of a GPU
        return None


def read_clocks(uuid: str) -> Clocks | None:
    if (handle := _handle(uuid)) is None:
        return None
    import pynvml

    try:
        sm = pynvml.nvmlDeviceGetClockInfo(handle, pynvml.NVML_CLOCK_SM)
        memory = pynvml.nvmlDeviceGetClockInfo(handle, pynvml.NVML_CLOCK_MEM)
        try:
            mask = pynvml.nvmlDeviceGetCurrentClocksEventReasons(handle)
        except (AttributeError, pynvml.NVMLError_FunctionNotFound):  # old bindings or drivers
            mask = pynvml.nvmlDeviceGetCurrentClocksThrottleReasons(handle)
    except pynvml.NVMLError:
        return None
    reasons = (words for bit, words in _THROTTLE_REASONS.items() if mask & bit)
    return Clocks(sm, memory, tuple(reasons))
