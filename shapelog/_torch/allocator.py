"""The private parts of torch's CUDA allocator."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch

# Beneath `torch.cuda`'s and `torch.accelerator`'s functions, which programs import by name.
_PEAK_RESETS = ("_cuda_resetPeakMemoryStats", "_accelerator_resetPeakStats")


def configure(settings: str) -> None:
    """As `PYTORCH_ALLOC_CONF` would have."""
    with warnings.catch_warnings(action="ignore"):  # its successor is missing from torch 2.9
        torch.cuda.memory._set_allocator_settings(settings)


@contextmanager
def before_peak_resets(callback: Callable[[], None]) -> Iterator[None]:
    """Calls `callback` whenever the allocator's peaks are about to be reset."""

    def announced(reset: Callable) -> Callable:
        def announce_and_reset(*args: Any) -> None:
            callback()
            reset(*args)

        return announce_and_reset

    with ExitStack() as stack:
        for name in _PEAK_RESETS:
            if reset := getattr(torch._C, name, None):  # a build may have no CUDA
                stack.enter_context(mock.patch.object(torch._C, name, announced(reset)))
        yield
