"""What every timer takes and gives."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

BLOCK_SECONDS = 1e-3  # of one sample; short, so that the two halves of a pair meet the same machine


@dataclass(frozen=True, kw_only=True)
class Subject:
    """A kernel, bound to its inputs."""

    run: Callable[[], Any]
    copy: Callable[[], "Subject"]  # the same kernel, on inputs of its own
    restore: Callable[[], None] | None = None  # undoes what an in-place op did to its inputs
    context: Callable[[], Any] = contextlib.nullcontext  # around each block of calls, untimed
    footprint: int = 0  # the bytes that its inputs and outputs take
    traffic: int | None = None  # the bytes that a call touches, if that is known
    uncapturable: str | None = None  # why a graph would run it wrongly, if it would


@dataclass(frozen=True)
class Survey:
    """How a warm kernel uses the GPU."""

    launch_seconds: float  # for which a call holds the host, when the GPU is idle
    event_seconds: float  # between events around one call
    synchronizes: bool  # whether the call waits for the GPU


@dataclass(frozen=True)
class Timing:
    """How a kernel's samples were taken."""

    timer: str
    on_gpu: bool = False
    launch_us: float | None = None
    holds_launch: bool = False  # whether the time includes the GPU's wait for the host
    kernels: list[str] = field(default_factory=list)
    sm_clock_mhz: int | None = None
    memory_clock_mhz: int | None = None
    throttle_reasons: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Obstacle:
    """Why a timer cannot serve. `reason` follows an implementation's name in a sentence."""

    reason: str
    spoils_process: bool = False


class CannotTime(Exception):
    """A timer cannot serve this kernel. Its message completes a sentence about the kernel."""

    def __init__(self, reason: str, spoils_process: bool = False) -> None:
        super().__init__(reason)
        self.obstacle = Obstacle(reason, spoils_process)


class Timer(Protocol):
    """Samples are in microseconds per call."""

    def sample(self) -> float:
        """One sample, to be paired with another kernel's."""

    def sample_alone(self, seconds: float) -> list[float]:
        """At least three samples, over about this long."""

    def timing(self) -> Timing: ...


def sample_for(timer: Timer, seconds: float, clock: Callable[[], float]) -> list[float]:
    samples = [timer.sample()]
    deadline = clock() + seconds
    while len(samples) < 3 or clock() < deadline:
        samples.append(timer.sample())
    return samples
