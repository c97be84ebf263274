"""Finding the real GPUs, without CUDA or torch in this process."""

import ctypes
import functools
import os
from pathlib import Path

from shapelog._util.errors import ShapeLogError, unknown
from shapelog._util.spelling import setting
from shapelog.process.workers.client import Server

_REAL_DEVICES = ("auto", "cuda", "cpu")
_CUDA_VARIABLE, _HIP_VARIABLE = "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"


def _probe() -> tuple[list[str], bool]:
    """The GPUs' names, and whether they are AMD's."""
    import torch

    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    return [torch.cuda.get_device_name(index) for index in range(count)], bool(torch.version.hip)


def _has_driver() -> bool:
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return Path("/dev/kfd").exists()  # AMD's, which torch also calls cuda
    return True


@functools.cache
def visible_gpus() -> dict[str, str]:
    """Each GPU's name, by the selector that `showing_only` takes for it."""
    if not _has_driver():
        return {}
    with Server(f"{__name__}:_probe") as probe:
        names, is_amd = probe.setup_result
    # HIP prefers its own variable. Both count among the GPUs that ROCR_VISIBLE_DEVICES leaves.
    listed = (is_amd and os.environ.get(_HIP_VARIABLE)) or os.environ.get(_CUDA_VARIABLE)
    selectors = listed.split(",") if listed else map(str, range(len(names)))
    return dict(zip(map(str.strip, selectors), names, strict=False))


def showing_only(*selectors: str) -> dict[str, str]:
    """The variables under which a process sees only these GPUs, whoever made them."""
    listed = ",".join(selectors)
    return {_CUDA_VARIABLE: listed, _HIP_VARIABLE: listed or "-1"}  # HIP may ignore an empty one


def real_device(device: str) -> str:
    """What `--device` means for a command that must run kernels."""
    on_cpu = setting("device", "cpu")
    if device.startswith("sim"):
        raise ShapeLogError(f"a simulated GPU runs no kernels; use {on_cpu}, or cuda on a GPU")
    if device not in _REAL_DEVICES:
        raise unknown("device", device, _REAL_DEVICES)
    if device == "cuda" and not visible_gpus():
        raise ShapeLogError(f"cuda needs a GPU and torch finds none; use {on_cpu}")
    return "cuda" if device != "cpu" and visible_gpus() else "cpu"
