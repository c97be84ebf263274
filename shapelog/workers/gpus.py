"""Finding the real GPUs, without CUDA or torch in this process."""

import ctypes
import functools
import os
from pathlib import Path

from shapelog.workers.client import Server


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
