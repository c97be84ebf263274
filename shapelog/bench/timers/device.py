"""What the GPU timers need of a device. `worker/cuda.py` has the real one."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

# CUPTI can drop the first kernels of a session, and more in each later session. So a session opens
# with this many markers, and if none of them is recorded, it is run again with the next number.
PADDINGS = (32, 512, 8192)


@dataclass(frozen=True)
class KernelRecord:
    """A kernel, copy or fill, with the seconds at which it ran on the device."""

    name: str
    start: float
    end: float


@dataclass(frozen=True)
class Clocks:
    """A GPU's clocks at one moment."""

    sm_mhz: int
    memory_mhz: int
    throttle_reasons: tuple[str, ...] = ()


class Graph(Protocol):
    """A CUDA graph, with a stream that no other live graph has.

    cuBLAS has a workspace for each stream, which torch frees with any graph captured on it.
    """

    def stream(self) -> AbstractContextManager:
        """Makes its stream current."""

    def capture(self, work: Callable[[], None]) -> None:
        """May raise `CannotTime`."""

    def replay(self) -> None: ...


class Device(Protocol):
    """Work goes on the current stream, and is only queued unless it says otherwise."""

    l2_bytes: int
    cache_bytes: int  # of the last cache before memory, which may lie beyond the L2

    def now(self) -> float:
        """The host's clock, in seconds."""

    def synchronize(self) -> None:
        """Wait for all the work on every stream."""

    def record(self) -> Any:
        """Queue an event."""

    def has_reached(self, event: Any) -> bool: ...

    def seconds_between(self, start: Any, end: Any) -> float: ...

    def stall(self, seconds: float) -> None:
        """Queue a kernel that does nothing for at least this long."""

    def flush_l2(self) -> None:
        """Queue a kernel that pushes the inputs out of every cache."""

    def mark(self) -> None:
        """Queue a tiny kernel that can be told from others in a trace."""

    def new_graph(self) -> Graph: ...

    def trace(self, work: Callable[[], None]) -> list[KernelRecord]:
        """Run work to its end under CUPTI. Without CUPTI there are no records."""

    def detach_cupti(self) -> None:
        """CUPTI stays attached after a trace, and slows every launch until this is called."""

    def free_bytes(self) -> int: ...

    def clocks(self) -> Clocks | None:
        """None if the driver does not say."""
