"""Many calls in one CUDA graph, so that they share the cost of one pair of events."""

import math
from typing import Any

from shapelog.bench.timers.base import CannotTime, Subject, Survey
from shapelog.bench.timers.gpu import Gpu, GpuTimer, Reading

_MOST_CALLS = 128
_FEWEST_CALLS = 8  # below which a short kernel gains little over events
_GRAPH_LAUNCH_SECONDS = 100e-6
_EMPTY_EVENTS_SECONDS = 20e-6  # well above what a pair of events reads with nothing between them


class GraphTimer(GpuTimer):
    """One pair of events around a graph of calls."""

    method = "CUDA graph"

    def __init__(self, subject: Subject, survey: Survey, gpu: Gpu) -> None:
        super().__init__(subject, survey, gpu)
        if survey.synchronizes:
            raise CannotTime("waits for the GPU, which a graph cannot capture")
        if subject.uncapturable:
            raise CannotTime(subject.uncapturable)
        self._calls, copies = self._plan()
        # Each copy keeps its latest result, so that outputs rotate through memory as inputs do.
        self._results: list[Any] = [None] * copies
        device = gpu.device
        self._graph = device.new_graph()
        device.synchronize()
        with subject.context():
            # Autograd runs a backward pass on the stream of its forward pass, which binding makes.
            with self._graph.stream():
                self._copies = [subject.copy() for _ in range(copies)]
                self._run_calls()  # libraries set themselves up for each stream
            device.synchronize()
            if self._uses_default_stream():
                raise CannotTime("launches on the default stream, which a graph would miss")
            self._results = [None] * copies
            self._graph.capture(self._run_calls)
        self.block()  # the first replay uploads the graph

    def _plan(self) -> tuple[int, int]:
        """The calls in the graph, and the copies of the inputs that they rotate through."""
        subject, device = self.subject, self.gpu.device
        wanted = calls = self.calls_per_block(_MOST_CALLS)
        if subject.restore or (self.gpu.cold and not subject.traffic):
            copies = calls  # each call needs inputs that no other has touched
        elif self.gpu.cold and subject.traffic:
            # The others must push a copy out of the cache before its turn comes again.
            copies = min(calls, 1 + math.ceil(2 * device.cache_bytes / subject.traffic))
        else:
            copies = 1
        room = device.free_bytes() // 4
        if subject.restore and not self.gpu.cold:
            room = min(room, device.l2_bytes // 2)  # or they would not stay warm
        fitting = room // max(subject.footprint, 1)
        if copies > fitting:
            calls = copies = fitting
        if calls < min(wanted, _FEWEST_CALLS):
            raise CannotTime("needs more copies of its inputs than there is room for")
        return calls, copies

    def _run_calls(self) -> None:
        for call in range(self._calls):
            turn = call % len(self._copies)
            self._results[turn] = None
            self._results[turn] = self._copies[turn].run()

    def _uses_default_stream(self) -> bool:
        """Such a kernel would run at once, and leave a graph that takes no time."""

        def on_side_stream() -> None:
            with self._graph.stream():
                self._run_calls()

        def reset() -> None:
            self.reset()
            self.gpu.device.synchronize()

        launch_seconds = self._calls * self.survey.launch_seconds
        reading = self.gpu.hiding_launch(on_side_stream, launch_seconds, reset)
        return reading.seconds > _EMPTY_EVENTS_SECONDS

    def reset(self) -> None:
        self.gpu.reset(*self._copies)

    def queue(self) -> None:
        self._graph.replay()

    def block(self) -> Reading:
        whole = self.gpu.hiding_launch(self.queue, _GRAPH_LAUNCH_SECONDS, self.reset)
        return Reading(whole.seconds / self._calls, whole.holds_launch)
