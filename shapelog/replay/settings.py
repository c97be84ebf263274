"""How a replay is run, and what it finds out about one implementation of one call."""

from dataclasses import dataclass, field

OVER_BUDGET = "over --budget"  # how the reason starts for a row that was left out


@dataclass(frozen=True, kw_only=True)
class Settings:
    device: str  # cuda or cpu
    dtype: str | None = None  # in place of each call's own
    budget: float = 45.0  # seconds
    timeout: float = 60.0  # seconds that a call may take beyond its estimate
    threads: int = 1
    seed: int = 0
    cold_cache: bool = True  # on a GPU
    min_effect: float = 0.03  # smaller differences are called `same`
    instructions: bool = False
    imports: tuple[str, ...] = ()
    # Flags that pick algorithms. None leaves torch's default.
    tf32: bool | None = None
    reduced_precision: bool | None = None
    cudnn_benchmark: bool | None = None


@dataclass
class Measurement:
    status: str = "ok"  # or skipped, failed or wrong
    reason: str | None = None
    samples_us: list[float] = field(default_factory=list)  # sample i of each impl is from round i
    timer: str | None = None
    launch_us: float | None = None
    compile_seconds: float | None = None
    kernels: list[str] = field(default_factory=list)
    instructions_by_function: dict[str, float] = field(default_factory=dict)  # for one call


@dataclass(frozen=True)
class Refusal:
    """A worker's answer when a call cannot be made here, which is no failure."""

    reason: str
