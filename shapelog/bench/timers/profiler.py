"""The durations that CUPTI records for each kernel, which leave out every gap between them."""

import statistics

from shapelog.bench.timers.base import Subject, Survey
from shapelog.bench.timers.gpu import Gpu, GpuTimer, Reading
from shapelog.bench.timers.tracing import busy_seconds


class ProfilerTimer(GpuTimer):
    """The kernels' own durations, from CUPTI."""

    method = "CUPTI kernel durations"

    def __init__(self, subject: Subject, survey: Survey, gpu: Gpu) -> None:
        super().__init__(subject, survey, gpu)
        with subject.context():
            self.block()  # raises if CUPTI is absent

    def block(self) -> Reading:
        calls = self.gpu.tracer.calls(self.subject.run, self.calls_per_block(most=10), self.reset)
        return Reading(statistics.median(map(busy_seconds, calls)), holds_launch=False)
