"""What passes between `shapelog profile` and its worker."""

from dataclasses import dataclass, field
from pathlib import Path

from shapelog.core.signature import Signature


@dataclass(frozen=True, kw_only=True)
class ProfilePlan:
    """What is to be profiled, and for how many steps."""

    device: str
    steps: int
    warmup: int
    threads: int
    compile: bool = False
    trace: Path | None = None


@dataclass
class Usage:
    """One signature in one phase. The lists have an entry for each step."""

    signature: Signature
    phase: str
    calls: list[int]
    microseconds: list[float]
    allocated_bytes: list[int]


@dataclass(frozen=True)
class CompiledGraph:
    """torch's metrics of one compiled graph."""

    compile_id: str | None  # which a forward graph shares with its backward one
    phase: str
    function: str | None
    total_s: float | None
    inductor_s: float | None
    codegen_s: float | None
    fail_type: str | None
    fail_reason: str | None


@dataclass
class Findings:
    """What a profile's worker sends back."""

    batch_size: int | None
    step_us: list[float] = field(default_factory=list)  # with the profiler off
    usages: list[Usage] = field(default_factory=list)
    graphs: list[CompiledGraph] = field(default_factory=list)
    failure: str | None = None  # of compiling, or of the profiler
