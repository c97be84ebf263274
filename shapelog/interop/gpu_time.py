"""What ran on the GPU in a trace, and how much of that time a log accounts for."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import StrEnum

from shapelog.core.caveats import Caveat

_TOLERATED_SHARE = 0.01  # of the GPU time; a run that lacks more is incomplete
_TRITON_LAUNCHERS = ("cuLaunchKernel", "cuLaunchKernelEx", "hipModuleLaunchKernel")
_TRITON_BLOCKS = [[32 << power, 1, 1] for power in range(6)]  # a power of two of warps
# Triton leaves a function's name bare. Those that look so too are mangled C++, or a library's.
_BARE_NAME = re.compile(r"(?!_Z|nccl|nvjet_|cutlass|cudnn|sm\d+_|Cijk_)\w+", re.ASCII)


class Missing(StrEnum):
    """Why some GPU time is in no row."""

    GRAPH = "graph"
    OUTSIDE_OPS = "outside_ops"
    UNLINKED = "unlinked"


_EXPLANATIONS = {
    Missing.GRAPH: "ran in CUDA or HIP graphs, whose ops a trace does not show (turn graphs off)",
    Missing.OUTSIDE_OPS: "was launched outside any op that has shapes",
    Missing.UNLINKED: "has no launch in the trace, as when it was queued before profiling began",
}


@dataclass(frozen=True, slots=True)
class TracedKernel:
    """One kernel, copy or fill on the GPU."""

    name: str
    us: float
    launcher: str | None = None  # such as cudaLaunchKernel, if the trace holds the launch
    block: object = None  # its threads, if the trace says

    @property
    def is_from_graph(self) -> bool:
        return "GraphLaunch" in (self.launcher or "")

    @property
    def is_like_triton(self) -> bool:
        """A trace does not say what compiled a kernel, so this goes by its name and launch."""
        if not _BARE_NAME.fullmatch(self.name):
            return False
        is_launched_so = self.launcher in _TRITON_LAUNCHERS
        has_such_blocks = self.block is None or self.block in _TRITON_BLOCKS
        return self.name.startswith("triton_") or (is_launched_so and has_such_blocks)

    @property
    def why_missing(self) -> Missing:
        if self.is_from_graph:
            return Missing.GRAPH
        return Missing.OUTSIDE_OPS if self.launcher else Missing.UNLINKED


@dataclass(frozen=True)
class GpuTime:
    """Summed over streams and cards, so that kernels which overlap each count in full."""

    total_us: float
    missing_us: Mapping[str, float]  # by `Missing`, the largest first

    @classmethod
    def of(cls, kernels: Iterable[TracedKernel], left_over: Iterable[TracedKernel]) -> "GpuTime":
        missing: Counter[str] = Counter()
        for kernel in left_over:
            missing[kernel.why_missing.value] += kernel.us  # type: ignore[assignment]
        largest_first = {reason: round(us, 3) for reason, us in missing.most_common() if us}
        return cls(round(sum(kernel.us for kernel in kernels), 3), largest_first)

    @property
    def logged_share(self) -> float:
        missing_us = sum(self.missing_us.values())
        return max(1 - missing_us / self.total_us, 0.0) if missing_us else 1.0

    @property
    def caveats(self) -> tuple[str, ...]:
        return (Caveat.INCOMPLETE,) if self.logged_share < 1 - _TOLERATED_SHARE else ()

    def __str__(self) -> str:
        share, total = _percent(self.logged_share), f"{self.total_us / 1000:,.3f} ms"
        clauses = [f"the log accounts for {share} of the trace's {total} of GPU time"]
        for reason, us in self.missing_us.items():
            clauses.append(f"{_percent(us / self.total_us)} {_EXPLANATIONS[Missing(reason)]}")
        return "; ".join(clauses)


def _percent(share: float) -> str:
    """Never rounded to all or nothing."""
    if 0 < share < 0.0005:
        return "under 0.1%"
    if 0.9995 <= share < 1:
        return "over 99.9%"
    return f"{share:.1%}".replace(".0%", "%")
