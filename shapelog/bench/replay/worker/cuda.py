"""The current CUDA device, as the timers need it."""

import functools
import gc
import os
import time
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile, supported_activities

from shapelog._torch import internals
from shapelog._util.errors import first_line
from shapelog.bench.replay.worker import nvml
from shapelog.bench.replay.worker.environment import variables_set
from shapelog.bench.timers import CannotTime
from shapelog.bench.timers.device import Clocks, KernelRecord
from shapelog.core.signature import Signature

_CYCLES_PER_SECOND = 3e9  # no GPU's clock is much faster, so a stall is never much too short
_FLUSH_FACTOR = 4  # times the cache's size, since its lines are not evicted strictly in order
_UNKNOWN_L2_BYTES = 64 << 20
_AMD_CACHE_BYTES = (
    256 << 20
)  # the largest Infinity Cache, which lies beyond the L2 that HIP reports
_POOLED_STREAMS = 32  # which torch hands out in turn
_TEARDOWN = "TEARDOWN_CUPTI"
_TEARDOWN_SECONDS = 0.03


def capture_hazard(signature: Signature) -> str | None:
    """Why a graph of this call would run wrongly, though capturing it raises no error.

    Efficient attention keeps its seed on the host, unless its forward pass is being captured. A
    backward pass that is captured gives the seed's address to the kernel, wherever it lies.
    """
    if "backward" in signature.op and signature.arguments.get("dropout_p"):
        return "may keep its dropout's seed on the host, where a graph cannot read it"
    return None


class CudaGraph:
    """`timers/device.py` says what each method of this and of `CudaDevice` does."""

    def __init__(self, stream: torch.cuda.Stream) -> None:
        self.own_stream = stream
        self._graph = torch.cuda.CUDAGraph()

    def stream(self) -> AbstractContextManager:
        return torch.cuda.stream(self.own_stream)

    def capture(self, work: Callable[[], None]) -> None:
        try:
            # torch leaves its stream current when a capture fails, and the outer block mends that.
            with self.stream(), torch.cuda.graph(self._graph, stream=self.own_stream):
                work()
        except RuntimeError as error:
            # The random generator and the allocator can be left believing that it goes on.
            reason = f"cannot be captured ({first_line(error.__context__ or error, 120)})"
            raise CannotTime(reason, spoils_process=True) from error

    def replay(self) -> None:
        self._graph.replay()


class CudaDevice:
    """The real form of the timers' `Device`."""

    def __init__(self) -> None:
        self._properties = torch.cuda.get_device_properties(torch.cuda.current_device())
        self.l2_bytes: int = self._properties.L2_cache_size or _UNKNOWN_L2_BYTES
        self.cache_bytes = max(self.l2_bytes, _AMD_CACHE_BYTES if torch.version.hip else 0)
        self._marker = torch.zeros(1, dtype=torch.int16, device="cuda")
        self._graphs: weakref.WeakSet[CudaGraph] = weakref.WeakSet()

    @functools.cached_property
    def _flush_buffer(self) -> torch.Tensor:
        return torch.empty(_FLUSH_FACTOR * self.cache_bytes // 4, dtype=torch.int32, device="cuda")

    @functools.cached_property
    def _streams(self) -> list[torch.cuda.Stream]:
        return [torch.cuda.Stream() for _ in range(_POOLED_STREAMS)]

    def now(self) -> float:
        return time.perf_counter()

    def synchronize(self) -> None:
        torch.cuda.synchronize()

    def record(self) -> torch.cuda.Event:
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def has_reached(self, event: torch.cuda.Event) -> bool:
        return event.query()

    def seconds_between(self, start: torch.cuda.Event, end: torch.cuda.Event) -> float:
        return start.elapsed_time(end) / 1e3

    def stall(self, seconds: float) -> None:
        internals.stall_gpu(int(seconds * _CYCLES_PER_SECOND))

    def flush_l2(self) -> None:
        self._flush_buffer.zero_()

    def mark(self) -> None:
        self._marker.bitwise_not_()  # on int16, which models do not use

    def new_graph(self) -> CudaGraph:
        """On the first free stream, since each one that is used may keep a cuBLAS workspace."""
        if len(self._graphs) == len(self._streams):
            gc.collect()
        taken = [graph.own_stream for graph in self._graphs]
        stream = next((stream for stream in self._streams if stream not in taken), None)
        if stream is None:
            raise CannotTime("finds every stream taken by another graph")
        self._graphs.add(graph := CudaGraph(stream))
        return graph

    def trace(self, work: Callable[[], None]) -> list[KernelRecord]:
        if ProfilerActivity.CUDA not in supported_activities():
            return []
        self.synchronize()
        # Kineto reads the variable as a session starts, to attach again, and as it ends, to detach.
        with (
            variables_set({_TEARDOWN: "1"}),
            profile(activities=[ProfilerActivity.CUDA]) as session,
        ):
            os.environ[_TEARDOWN] = "0"  # or this session's teardown could land in the next one
            work()
            self.synchronize()
        return [
            KernelRecord(event.name, event.time_range.start / 1e6, event.time_range.end / 1e6)
            for event in session.events() or ()
            if event.device_type == DeviceType.CUDA and not event.is_user_annotation
        ]

    def detach_cupti(self) -> None:
        cuda = tuple(map(int, (torch.version.cuda or "0").split(".")))
        # Before CUDA 12.6, attaching again can crash a process that has used graphs.
        if cuda < (12, 6) or ProfilerActivity.CUDA not in supported_activities():
            return
        with variables_set({_TEARDOWN: "1"}):
            with profile(activities=[ProfilerActivity.CUDA]):
                self.mark()
            # A thread of Kineto's gets ready, and the next call of CUDA then does the detaching.
            deadline = self.now() + _TEARDOWN_SECONDS
            while self.now() < deadline:
                time.sleep(0.002)
                self.synchronize()

    def free_bytes(self) -> int:
        cached = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
        return torch.cuda.mem_get_info()[0] + cached

    def clocks(self) -> Clocks | None:
        # NVML numbers the GPUs in its own way, whatever CUDA_VISIBLE_DEVICES says.
        return nvml.read_clocks(f"GPU-{self._properties.uuid}")
