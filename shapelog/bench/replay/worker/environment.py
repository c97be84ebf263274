"""Setting up the process that times calls, and describing it for the record."""

import contextlib
import os
import platform
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from shapelog.bench.correctness.tolerance import uses_tf32
from shapelog.bench.replay.settings import Settings


def apply(settings: Settings) -> None:
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    torch.set_num_threads(settings.threads)
    if settings.tf32 is not None:
        matmul.allow_tf32 = cudnn.allow_tf32 = settings.tf32
    if settings.reduced_precision is not None:
        matmul.allow_bf16_reduced_precision_reduction = settings.reduced_precision
        matmul.allow_fp16_reduced_precision_reduction = settings.reduced_precision
    if settings.cudnn_benchmark is not None:
        cudnn.benchmark = settings.cudnn_benchmark


@contextlib.contextmanager
def preserved(settings: Settings) -> Iterator[None]:
    """Undoes what a replay does to torch's state, for a process that goes on afterwards."""
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    with contextlib.ExitStack() as stack:
        gpus = range(torch.cuda.device_count()) if settings.device == "cuda" else ()
        stack.enter_context(torch.random.fork_rng(gpus))
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        stack.callback(setattr, cudnn, "benchmark", cudnn.benchmark)
        if settings.tf32 is not None:
            stack.callback(setattr, matmul, "allow_tf32", uses_tf32("gemm"))
            stack.callback(setattr, cudnn, "allow_tf32", uses_tf32("conv"))
        if settings.reduced_precision is not None:
            for dtype in ("bf16", "fp16"):
                name = f"allow_{dtype}_reduced_precision_reduction"
                stack.callback(setattr, matmul, name, getattr(matmul, name))
        yield


@contextlib.contextmanager
def variables_set(changes: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in changes if name in os.environ}
    os.environ.update(changes)
    try:
        yield
    finally:
        for name in changes:
            os.environ.pop(name, None)
        os.environ.update(before)


def describe(settings: Settings) -> dict[str, Any]:
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    on_gpu = settings.device == "cuda"
    processor = _search("/proc/cpuinfo", r"model name\s*: (.+)") or platform.machine()
    gpu_timer = "CUDA events" if settings.timer == "events" else settings.timer
    return {
        "torch": str(torch.__version__),
        "python": platform.python_version(),
        "device": settings.device,
        "device_name": torch.cuda.get_device_name() if on_gpu else processor,
        "driver": _search("/proc/driver/nvidia/version", r" (\d+\.[\d.]+) ") if on_gpu else None,
        "threads": torch.get_num_threads(),
        "timer": gpu_timer if on_gpu else "wall clock",
        "cache": "cold" if on_gpu and settings.cold else "warm",
        "fill": "normal",
        "seed": settings.seed,
        "dtype": settings.dtype,
        "tf32_matmul": uses_tf32("gemm"),
        "tf32_cudnn": uses_tf32("conv"),
        "reduced_precision_bf16": matmul.allow_bf16_reduced_precision_reduction,
        "reduced_precision_fp16": matmul.allow_fp16_reduced_precision_reduction,
        "cudnn_benchmark": cudnn.benchmark,
    }


def _search(file: str, pattern: str) -> str | None:
    with contextlib.suppress(OSError):
        if match := re.search(pattern, Path(file).read_text()):
            return match[1]
    return None
