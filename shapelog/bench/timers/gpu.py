"""What the GPU timers share: hiding the launch, surveying a kernel, and watching the clocks."""

import abc
import contextlib
import statistics
from collections.abc import Callable
from typing import ClassVar, NamedTuple

from shapelog.bench.timers.base import (
    BLOCK_SECONDS,
    CannotTime,
    Subject,
    Survey,
    Timing,
    sample_for,
)
from shapelog.bench.timers.device import Clocks, Device
from shapelog.bench.timers.tracing import KernelTracer

_WARM_UP_SECONDS = 0.025  # as in Triton's `do_bench`; it raises the clocks too
_STALL_MARGIN = 50e-6  # seconds, for queueing the events
_STALL_GROWTH = (1, 4, 16)  # a launch that outlasts its stall is tried again behind a longer one
_SYNC_STALL = 2e-3  # seconds; far longer than the host is likely to pause by chance
_CLOCKS_EVERY = 0.1  # seconds
_CLOCKS_EVERY_CALLS = 10  # at least, as a reading takes a call of its own
_CLOCKS_STALL = 4e-3  # seconds, for the driver to answer
_SHORTEST = 1e-9  # a call that launches nothing can read as zero, which no ratio survives


class Reading(NamedTuple):
    """The device's time for some work."""

    seconds: float
    holds_launch: bool  # whether the GPU began before the host had queued all of it


class Gpu:
    """A device, and how one replay uses it."""

    def __init__(self, device: Device, cold: bool) -> None:
        self.device, self.cold = device, cold
        self.tracer = KernelTracer(device)

    def reset(self, *subjects: Subject) -> None:
        """Queue what must come before a call: its original inputs, and then a cold L2."""
        for subject in subjects:
            if subject.restore:
                subject.restore()
        if self.cold:
            self.device.flush_l2()

    def between_events(self, work: Callable[[], object], stall: float) -> Reading:
        """The GPU stalls while the work is queued, so that it never idles between the events."""
        device = self.device
        device.stall(stall)
        start = device.record()
        work()
        end = device.record()
        is_late = device.has_reached(start)
        device.synchronize()
        return Reading(device.seconds_between(start, end), is_late)

    def hiding_launch(
        self, work: Callable[[], object], launch_seconds: float, reset: Callable[[], None]
    ) -> Reading:
        """For work that does not wait for the GPU."""
        for growth in _STALL_GROWTH:
            reset()
            reading = self.between_events(work, growth * (2 * launch_seconds + _STALL_MARGIN))
            if not reading.holds_launch:
                break
        return reading

    def clocks_during(self, work: Callable[[], object], reset: Callable[[], None]) -> Clocks | None:
        """An idle GPU lowers its clocks and stops throttling, so it must be busy all the while."""
        device = self.device
        for growth in _STALL_GROWTH:
            reset()
            work()
            device.stall(growth * _CLOCKS_STALL)
            end = device.record()
            clocks = device.clocks()
            was_busy = not device.has_reached(end)
            device.synchronize()
            if was_busy or clocks is None:
                return clocks
        return None

    def timed_call(self, subject: Subject, launch_seconds: float, synchronizes: bool) -> Reading:
        if not synchronizes:
            return self.hiding_launch(subject.run, launch_seconds, lambda: self.reset(subject))
        self.reset(subject)  # no stall can outlast a call that waits for it
        return self.between_events(subject.run, _STALL_MARGIN)

    def survey(self, subject: Subject) -> Survey:
        self.tracer.detach()
        with subject.context():
            self._launch_seconds(subject)  # which may load, plan or tune
            launches: list[float] = []
            deadline = self.device.now() + _WARM_UP_SECONDS
            while len(launches) < 3 or self.device.now() < deadline:
                launches.append(self._launch_seconds(subject))
            launch = statistics.median(launches)
            synchronizes = all(self._outlasts_a_stall(subject, launch) for _ in range(2))
            seconds = min(self.timed_call(subject, launch, synchronizes).seconds for _ in range(2))
        return Survey(launch, seconds, synchronizes)

    def _launch_seconds(self, subject: Subject) -> float:
        """On an idle GPU, so that a call that synchronizes waits for no work of ours."""
        if subject.restore:
            subject.restore()
        self.device.synchronize()
        start = self.device.now()
        subject.run()
        seconds = self.device.now() - start
        self.device.synchronize()
        return seconds

    def _outlasts_a_stall(self, subject: Subject, launch_seconds: float) -> bool:
        self.reset(subject)
        return self.between_events(subject.run, 2 * launch_seconds + _SYNC_STALL).holds_launch


class GpuTimer(abc.ABC):
    """A subclass names its method and takes one sample. Its constructor may raise `CannotTime`."""

    method: ClassVar[str]

    def __init__(self, subject: Subject, survey: Survey, gpu: Gpu) -> None:
        self.subject, self.survey, self.gpu = subject, survey, gpu
        self._clocks: list[Clocks] = []
        self._clocks_due = gpu.device.now()
        self._held: list[bool] = []  # whether each sample holds the launch

    @abc.abstractmethod
    def block(self) -> Reading:
        """The device's time for one call, from one block of calls."""

    def calls_per_block(self, most: int) -> int:
        fitting = int(BLOCK_SECONDS / max(self.survey.event_seconds, _SHORTEST))
        return min(max(fitting, 1), most)

    def sample(self) -> float:
        with self.subject.context():
            seconds, holds_launch = self.block()
            if self.gpu.device.now() >= self._clocks_due:
                self._read_clocks()
        self._held.append(holds_launch)
        return max(seconds, _SHORTEST) * 1e6

    def _read_clocks(self) -> None:
        if clocks := self.gpu.clocks_during(self.queue, self.reset):
            self._clocks.append(clocks)
        pause = max(_CLOCKS_EVERY, _CLOCKS_EVERY_CALLS * self.survey.event_seconds)
        self._clocks_due = self.gpu.device.now() + pause

    def sample_alone(self, seconds: float) -> list[float]:
        return sample_for(self, seconds, self.gpu.device.now)

    def held_launch(self) -> str:
        """How the timer's name says that the time holds the launch."""
        return "with the launch, which could not be hidden"

    def timing(self) -> Timing:
        kernels = []
        with self.subject.context(), contextlib.suppress(CannotTime):  # CUPTI is absent
            [records] = self.gpu.tracer.calls(
                self.subject.run, 1, lambda: self.gpu.reset(self.subject)
            )
            kernels = list(dict.fromkeys(record.name for record in records))
        reasons = {reason for clocks in self._clocks for reason in clocks.throttle_reasons}
        name = f"{self.method}, {'cold' if self.gpu.cold else 'warm'} L2"
        holds_launch = statistics.median_high(self._held or [False])  # as the time is a median
        return Timing(
            timer=f"{name}, {self.held_launch()}" if holds_launch else name,
            holds_launch=holds_launch,
            on_gpu=True,
            launch_us=self.survey.launch_seconds * 1e6,
            kernels=kernels,
            sm_clock_mhz=min((clocks.sm_mhz for clocks in self._clocks), default=None),
            memory_clock_mhz=min((clocks.memory_mhz for clocks in self._clocks), default=None),
            throttle_reasons=sorted(reasons),
        )

    def reset(self) -> None:
        """What must come before `queue`."""
        self.gpu.reset(self.subject)

    def queue(self) -> None:
        """The work that this timer times, once."""
        self.subject.run()
