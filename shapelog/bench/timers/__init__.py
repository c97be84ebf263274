"""Taking samples of a kernel's time. The GPU is behind `Device`, so nothing here imports torch.

To add a GPU timer, write a `GpuTimer` in a module of its own, and name it in `GPU_TIMERS`.
"""

from collections.abc import Sequence

from shapelog.bench.timers.base import CannotTime, Obstacle, Subject, Survey, Timer, Timing
from shapelog.bench.timers.events import EventTimer
from shapelog.bench.timers.gpu import Gpu, GpuTimer
from shapelog.bench.timers.graph import GraphTimer
from shapelog.bench.timers.profiler import ProfilerTimer
from shapelog.bench.timers.wall import WallTimer

__all__ = [
    "GPU_TIMERS",
    "TIMER_CHOICES",
    "CannotTime",
    "Gpu",
    "Obstacle",
    "Subject",
    "Survey",
    "Timer",
    "Timing",
    "WallTimer",
    "timers_to_try",
]

GPU_TIMERS: dict[str, type[GpuTimer]] = {
    "events": EventTimer,
    "graph": GraphTimer,
    "profiler": ProfilerTimer,
}
TIMER_CHOICES = ("auto", *GPU_TIMERS)

# A pair of events adds a few microseconds, which is a tenth or more of a shorter call.
_SHORT_SECONDS = 30e-6


def timers_to_try(choice: str, surveys: Sequence[Survey]) -> list[str]:
    """The best first, for kernels that are to be compared. Events come last, and always work."""
    if choice != "auto":
        return list(dict.fromkeys([choice, "events"]))
    if any(survey.synchronizes for survey in surveys):
        return ["profiler", "events"]  # events would count the GPU's wait for the host
    if min(survey.event_seconds for survey in surveys) < _SHORT_SECONDS:
        return ["graph", "profiler", "events"]
    return ["events"]
