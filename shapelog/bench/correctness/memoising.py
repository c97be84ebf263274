"""Noticing a kernel that is right, but is fast only on values that it has already seen."""

import math
import time
from collections.abc import Callable
from typing import Any

import torch

from shapelog.bench.correctness.memory import Arena
from shapelog.rebuild.bound import Call

_TRIES = 5  # each must show it, so that no pause of the machine can
_FACTOR = 3  # more than a branch predictor gains from seeing values again
_MARGIN_SECONDS = 20e-6


def memoising_fault(
    arena: Arena, new_values: Callable[[], Call], bind: Callable[[], Callable[[], Any]]
) -> str | None:
    """Times a call on new values, and another on the same ones, each after a like refill."""
    ratios, repeated = [], math.inf
    for _ in range(_TRIES):
        values = new_values()
        before = _seconds(arena, arena.values, bind)  # which also wakes the kernel's code up
        fresh = _seconds(arena, values, bind)
        repeated = min(repeated, before, _seconds(arena, values, bind))
        if fresh < _FACTOR * repeated + _MARGIN_SECONDS:
            return None
        ratios.append(fresh / repeated)
    return f"it keeps results: a call on values that it has seen is {min(ratios):,.0f}× as fast"


def _seconds(arena: Arena, values: Call, bind: Callable[[], Callable[[], Any]]) -> float:
    arena.load(values)
    run = bind()
    _wait()
    start = time.perf_counter()
    run()
    _wait()
    return time.perf_counter() - start


def _wait() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
