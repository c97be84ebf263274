"""Letting torch's own CUDA code check a call and allocate its results, while launches do nothing.

It yields shapes, strides, dtypes, errors and memory use. It yields no values and no times.
"""

import contextlib
import ctypes
import functools
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from shapelog._torch import internals
from shapelog._torch.error_wordings import is_cuda_library_error
from shapelog._util.trees import leaves
from shapelog.capture.simulator import contents

# The launch modes of `launches.h`. Planning also skips copies, which would touch real memory.
_REFUSED, _PLANNING, _HOLLOW = range(3)
# Other libraries' ops may be Python that launches through the driver, as Triton's are.
_NAMESPACES = ("aten", "torchvision")
_LARGEST_HOST_TENSOR = 1 << 16  # elements; the host code works on CPU tensors for real


class CannotPlan(Exception):
    """The call needs a value from the GPU, or a library that is not stood in for."""


class WouldRaise(Exception):
    """A real GPU would raise `error` for this call."""

    def __init__(self, error: Exception) -> None:
        self.error = error


@functools.cache
def _runtime() -> ctypes.PyDLL:
    return ctypes.PyDLL(None)


@contextlib.contextmanager
def planning() -> Iterator[None]:
    """In this thread, launches and copies do nothing, and a read raises `CannotPlan`."""
    _runtime().shapelog_set_thread_mode(_PLANNING)
    try:
        yield
    except RuntimeError as error:
        if _runtime().shapelog_left_unanswered() or is_cuda_library_error(error):
            raise CannotPlan from error
        raise
    finally:
        _runtime().shapelog_set_thread_mode(_REFUSED)


def call(op: Any, arguments: dict[str, Any]) -> Any:
    """Runs an op's host code, which allocates its results and leaves them unwritten."""
    for tensor in leaves(Tensor, arguments):
        if tensor.is_cpu:
            contents.settle(tensor)
    with planning():
        return internals.call(op, arguments)


def try_call(op: Any, arguments: dict[str, Any]) -> Any:
    """The first call of a signature. Raises `CannotPlan` or `WouldRaise`."""
    inputs = leaves(Tensor, arguments)
    on_host = [tensor for tensor in inputs if not tensor.is_cuda]
    if op.namespace not in _NAMESPACES or any(t.numel() > _LARGEST_HOST_TENSOR for t in on_host):
        raise CannotPlan
    try:
        return call(op, arguments)
    except (RuntimeError, ValueError, IndexError, TypeError) as error:
        raise WouldRaise(error) from None  # `error` is raised again, so it must be no cause


def shares_memory(results: list[Tensor], inputs: list[Tensor]) -> bool:
    """Some kernels return parts of one buffer, and the simulator tracks values by buffer."""
    buffers = [id(tensor.untyped_storage()) for tensor in results]
    taken = {id(tensor.untyped_storage()) for tensor in inputs}
    return len(set(buffers) - taken) < len(buffers)


@contextlib.contextmanager
def hollow() -> Iterator[None]:
    """Launches do nothing, as the compiler makes some outside any dispatch mode."""
    make_launches_hollow()
    try:
        yield
    finally:
        _runtime().shapelog_set_process_mode(_REFUSED)


def make_launches_hollow() -> None:
    """From now on, outside the simulator, every kernel is launched and leaves memory as it was.

    This is for tests of code that needs a GPU. No value or time of such a process means anything.
    """
    _runtime().shapelog_set_process_mode(_HOLLOW)
