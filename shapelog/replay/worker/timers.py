"""Taking samples of one kernel's time, in microseconds per call."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

from shapelog import torch_private
from shapelog.replay.worker.kernels import Kernel

_BLOCK_SECONDS = 1e-3  # short, so that the two halves of a pair meet the same machine
_FLUSH_BYTES = 256 << 20  # several times any GPU's L2
_CYCLES_PER_SECOND = 2e9

Restore = Callable[[], None] | None  # undoes what an in-place op did to its inputs


class CpuTimer:
    def __init__(self, kernel: Kernel, restore: Restore) -> None:
        self.kernel, self.restore = kernel, restore
        self.name = "wall clock, warm cache"
        self._calls = 0  # in one block

    def _block(self, calls: int) -> float:
        """Seconds per call."""
        run, clock, spent = self.kernel.run, time.perf_counter, 0.0
        for _ in range(calls if self.restore else 1):
            if self.restore:
                self.restore()
            start = clock()
            for _ in range(1 if self.restore else calls):
                run()
            spent += clock() - start
        return spent / calls

    def sample(self) -> float:
        with self.kernel.context():
            if not self._calls:
                self._calibrate()
            if self._calls > 1:
                self._block(1)  # the process has just woken up
            return self._block(self._calls) * 1e6

    def _calibrate(self) -> None:
        self._calls = 1
        while self._calls < 1024 and self._block(self._calls) * self._calls < _BLOCK_SECONDS:
            self._calls *= 2

    def sample_alone(self, seconds: float, first_call: float) -> list[float]:
        if self.restore:  # which `Timer` would time too
            return self._sample_for(seconds)
        from torch.utils.benchmark import Timer

        self.name = "Timer.blocked_autorange, warm cache"
        names = {"run": self.kernel.run}
        timer = Timer(
            "run()", timer=time.perf_counter, globals=names, num_threads=torch.get_num_threads()
        )
        samples: list[float] = []
        with self.kernel.context():
            while len(samples) < 3:
                least = max(seconds, 2.5 * min(samples or [first_call]))
                samples += timer.blocked_autorange(min_run_time=least).times
        return [sample * 1e6 for sample in samples]

    def _sample_for(self, seconds: float) -> list[float]:
        samples, deadline = [self.sample()], time.monotonic() + seconds
        while len(samples) < 3 or time.monotonic() < deadline:
            samples.append(self.sample())
        return samples

    def describe(self) -> dict[str, Any]:
        return {"timer": self.name}


class CudaTimer(CpuTimer):
    """Events around each call, as in Triton's `do_bench`, but with the launch hidden."""

    def __init__(self, kernel: Kernel, restore: Restore, flush: torch.Tensor | None) -> None:
        super().__init__(kernel, restore)
        self.name = f"CUDA events, {'warm' if flush is None else 'cold'} L2"
        self._flush = flush
        self._launches: list[float] = []

    def _block(self, calls: int) -> float:
        pairs = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(calls)]
        for start, end in pairs:
            if self.restore:
                self.restore()
            if self._flush is not None:
                self._flush.zero_()
            # The GPU waits here while we queue the call, so that it never idles between the events.
            launch = statistics.median(self._launches[-9:] or [0])
            torch_private.stall_gpu(int(min(2 * launch + 2e-5, 2e-3) * _CYCLES_PER_SECOND))
            start.record()
            began = time.perf_counter()
            self.kernel.run()
            self._launches.append(time.perf_counter() - began)
            end.record()
        torch.cuda.synchronize()
        # A call that launches nothing can read as zero, which no ratio survives.
        return max(statistics.median(start.elapsed_time(end) for start, end in pairs) / 1e3, 1e-9)

    def _calibrate(self) -> None:
        deadline = time.monotonic() + 0.025  # warms the clocks up too
        seconds = self._block(1)
        while time.monotonic() < deadline:
            seconds = self._block(3)
        self._calls = min(max(int(_BLOCK_SECONDS / seconds), 1), 5)

    def sample_alone(self, seconds: float, first_call: float) -> list[float]:
        return self._sample_for(seconds)

    def describe(self) -> dict[str, Any]:
        from torch.profiler import ProfilerActivity, profile

        if self.restore:
            self.restore()
        torch.cuda.synchronize()
        with self.kernel.context(), profile(activities=[ProfilerActivity.CUDA]) as trace:
            self.kernel.run()
            torch.cuda.synchronize()
        on_gpu = (
            e.name for e in trace.events() or () if e.device_type == torch.autograd.DeviceType.CUDA
        )
        launch = statistics.median(self._launches) * 1e6
        return {"timer": self.name, "launch_us": launch, "kernels": list(dict.fromkeys(on_gpu))}


def flush_buffer() -> torch.Tensor:
    """Writing it evicts everything else from the L2 cache."""
    return torch.empty(_FLUSH_BYTES // 4, dtype=torch.int32, device="cuda")
