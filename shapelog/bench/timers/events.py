"""Events around each call, as in Triton's `do_bench`, with the launch hidden as in nvbench."""

import statistics

from shapelog.bench.timers.gpu import GpuTimer, Reading


class EventTimer(GpuTimer):
    """A pair of CUDA events around each call."""

    method = "CUDA events"

    def block(self) -> Reading:
        launch, synchronizes = self.survey.launch_seconds, self.survey.synchronizes
        calls = range(self.calls_per_block(most=5))
        readings = [self.gpu.timed_call(self.subject, launch, synchronizes) for _ in calls]
        seconds, held = zip(*readings, strict=True)
        return Reading(statistics.median(seconds), statistics.median_high(held))

    def held_launch(self) -> str:
        if self.survey.synchronizes:
            return "with the host's time after the call synchronizes"
        return super().held_launch()
