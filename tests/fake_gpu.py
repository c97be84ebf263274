"""A model of a GPU and its clock, for the timers. None of its times is a measurement.

The host queues work on a stream and goes on, and the device runs each stream's work in order.
"""

import contextlib
from dataclasses import dataclass, field

from shapelog.bench.timers import CannotTime, Subject
from shapelog.bench.timers.device import Clocks, KernelRecord

US = 1e-6
MIB = 1 << 20
LAUNCH = 3 * US  # of the host's time, for anything of the timers' own
EVENT = 2 * US  # of the device's time
CUPTI = 4 * US  # that it adds to each launch while it is attached
IDLE_CLOCKS = Clocks(345, 405)


class FakeGraph:
    """As in torch, it uses its stream's cuBLAS workspace, and frees that when it is destroyed."""

    def __init__(self, gpu, stream):
        self.gpu, self.own_stream, self.nodes = gpu, stream, None

    def __del__(self):
        if self.nodes is not None:
            self.gpu.workspaces.pop(self.own_stream, None)

    def stream(self):
        return self.gpu.on_stream(self.own_stream)

    def capture(self, work):
        gpu = self.gpu
        self.nodes = gpu.captured = []
        self.workspace = gpu.workspaces.setdefault(self.own_stream, object())
        try:
            with self.stream():
                work()
        except RuntimeError as error:
            raise CannotTime(f"cannot be captured ({error})", spoils_process=True) from error
        finally:
            gpu.captured = None

    def replay(self):
        gpu = self.gpu
        assert gpu.workspaces.get(self.own_stream) is self.workspace, "its workspace was freed"
        gpu.host += 10 * US
        for name, seconds in self.nodes:
            gpu.launch(name, seconds, host_seconds=0)


class FakeGpu:
    """`cache_bytes` is that of a cache beyond the L2. Asking for the clocks takes `query` µs."""

    def __init__(
        self,
        cupti=True,
        records_lost=0,
        free=40_000 * MIB,
        clocks=(),
        query=300,
        l2_bytes=50 * MIB,
        cache_bytes=0,
    ):
        self.cupti, self.records_lost, self.free = cupti, records_lost, free
        self.l2_bytes, self.cache_bytes = l2_bytes, max(l2_bytes, cache_bytes)
        self._clocks, self._query = list(clocks), query
        self.host = 0.0
        self.stream, self.busy_until = "default", {"default": 0.0}
        self.records, self.captured, self.workspaces = [], None, {}
        self.is_traced = False  # whether CUPTI is attached
        self.l2 = {}  # the bytes of each buffer that is cached, the oldest first

    def launch(self, name, seconds, host_seconds=LAUNCH, stream=None):
        """`seconds` is a function, called when the kernel runs."""
        self.host += host_seconds + (CUPTI if self.is_traced and host_seconds else 0)
        stream = stream or self.stream
        if self.captured is not None and stream != "default":
            self.captured.append((name, seconds))
            return
        start = max(self.host, self.busy_until.get(stream, 0))
        self.busy_until[stream] = start + seconds()
        self.records.append(KernelRecord(name, start, self.busy_until[stream]))

    def touch(self, buffer, size):
        """Whether the buffer was cached."""
        was_there = self.l2.pop(buffer, None) is not None
        self.l2[buffer] = size
        while sum(self.l2.values()) > self.cache_bytes:
            del self.l2[next(iter(self.l2))]
        return was_there

    def now(self):
        return self.host

    def synchronize(self):
        if self.captured is not None:
            raise RuntimeError("operation not permitted when stream is capturing")
        self.host = max(self.host, *self.busy_until.values())

    def record(self):
        self.launch("event", lambda: EVENT)
        return self.records.pop().end

    def has_reached(self, event):
        return self.host >= event

    def seconds_between(self, start, end):
        assert self.has_reached(end), "the event has not been reached"
        return end - start

    def stall(self, seconds):
        self.launch("spin", lambda: seconds)

    def flush_l2(self):
        self.l2.clear()
        self.launch("fill", lambda: 70 * US)

    def mark(self):
        self.launch("marker", lambda: US)

    @contextlib.contextmanager
    def on_stream(self, stream):
        before, self.stream = self.stream, stream
        try:
            yield
        finally:
            self.stream = before

    def new_graph(self):
        return FakeGraph(self, stream=object())

    def trace(self, work):
        self.synchronize()
        self.records, self.is_traced = [], self.cupti
        work()
        self.synchronize()
        return self.records[self.records_lost :][::-1] if self.cupti else []

    def detach_cupti(self):
        self.is_traced = False

    def free_bytes(self):
        return self.free

    def clocks(self):
        if not self._clocks:
            return None
        self.host += US * self._query
        if self.host >= max(self.busy_until.values()):
            return IDLE_CLOCKS
        return self._clocks.pop(0) if len(self._clocks) > 1 else self._clocks[0]


def illegal_access():
    raise RuntimeError("CUDA error: an illegal memory access was encountered")


@dataclass
class FakeKernel:
    """Its times are in microseconds."""

    cold: float
    warm: float | None = None
    launch: float = 8
    first_launch: float = 0  # more, the first time, as for cuDNN's plan
    hiccup_every: int = 0  # calls, at which the host pauses for a millisecond
    size: int = MIB
    synchronizes: bool = False
    in_place: bool = False
    capturable: bool = True
    seed_on_host: bool = False  # as in efficient attention's backward pass with dropout
    stream: str | None = None
    calls: int = 0
    spoilt: set = field(default_factory=set)  # inputs that a call has overwritten

    def on(self, gpu):
        inputs = object()

        def seconds():
            assert inputs not in self.spoilt, "it ran on inputs that were not restored"
            if self.in_place:
                self.spoilt.add(inputs)
            is_warm = gpu.touch(inputs, self.size)
            return US * (self.warm if is_warm and self.warm else self.cold)

        def run():
            if gpu.captured is not None and not self.capturable:
                raise RuntimeError("it allocates")
            host = self.launch + (0 if self.calls else self.first_launch)
            self.calls += 1
            if self.hiccup_every and self.calls % self.hiccup_every == 0:
                host += 1000
            faults = self.seed_on_host and gpu.captured is not None
            gpu.launch("my_kernel", illegal_access if faults else seconds, US * host, self.stream)
            if self.synchronizes:
                gpu.synchronize()

        def restore():
            self.spoilt.discard(inputs)
            gpu.touch(inputs, self.size)
            gpu.launch("copy", lambda: 5 * US)

        return Subject(
            run=run,
            copy=lambda: self.on(gpu),
            restore=restore if self.in_place else None,
            footprint=self.size,
            traffic=self.size,
        )
