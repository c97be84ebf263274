"""The modes that are active in this thread."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch.overrides import _get_current_function_mode_stack, _pop_mode
from torch.utils import _python_dispatch


def mode_depths() -> tuple[int, int]:
    """How many function modes and dispatch modes there are."""
    return len(_get_current_function_mode_stack()), torch._C._len_torch_dispatch_stack()


def leave_modes(depths: Sequence[int]) -> None:
    """Leave those that were entered since `mode_depths` gave `depths`."""
    while mode_depths()[0] > depths[0]:
        _pop_mode()
    while mode_depths()[1] > depths[1]:
        _python_dispatch._pop_mode()


def dispatch_modes() -> list[_python_dispatch.TorchDispatchMode]:
    """The one that sees a call first comes first."""
    return _python_dispatch._get_current_dispatch_mode_stack()[::-1]


@contextmanager
def outside(kind: type) -> Iterator[None]:
    """Turn off the innermost dispatch modes, for as long as they are of this kind."""
    if isinstance(_python_dispatch._get_current_dispatch_mode(), kind):
        with _python_dispatch._pop_mode_temporarily(), outside(kind):
            yield
    else:
        yield
