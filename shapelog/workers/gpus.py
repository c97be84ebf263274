"""Finding the real GPUs, without CUDA or torch in this process."""

import ctypes
import functools
import os
from pathlib import Path

from shapelog.errors import ShapeLogError, unknown
from shapelog.workers.client import Server

_REAL_DEVICES = ("auto", "cuda", "cpu")


def _names() -> list[str]:
    import torch

    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    return [torch.cuda.get_device_name(index) for index in range(count)]


def _has_driver() -> bool:
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return Path("/dev/kfd").exists()  # AMD's, which torch also calls cuda
    return True


@functools.cache
def visible_gpus() -> dict[str, str]:
    """Each GPU's name, by what `CUDA_VISIBLE_DEVICES` must say to select it."""
    if not _has_driver():
        return {}
    with Server(f"{__name__}:_names") as probe:
        names = probe.setup_result
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    selectors = listed.split(",") if listed else map(str, range(len(names)))
    return dict(zip(map(str.strip, selectors), names, strict=False))


def real_device(device: str) -> str:
    """What `--device` means for a command that must run kernels."""
    if device.startswith("sim"):
        raise ShapeLogError("a simulated GPU runs no kernels; use --device cpu, or cuda on a GPU")
    if device not in _REAL_DEVICES:
        raise unknown("device", device, _REAL_DEVICES)
    if device == "cuda" and not visible_gpus():
        raise ShapeLogError("--device cuda needs a GPU and torch finds none; use --device cpu")
    return "cuda" if device != "cpu" and visible_gpus() else "cpu"
