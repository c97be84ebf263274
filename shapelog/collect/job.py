"""What passes between a harvest and its workers."""

from dataclasses import dataclass
from pathlib import Path

from shapelog.collect.suites import Request, Suite
from shapelog.core.run import Entry, Run

DTYPES = ("bf16", "fp16", "fp32", "amp", "fp8")


@dataclass(frozen=True, kw_only=True)
class Recording:
    """How calls are recorded."""

    device: str
    simulated: bool
    ops: str | None = None
    values: bool = True


@dataclass(frozen=True)
class Job:
    """One run of a harvest."""

    suite: Suite
    request: Request
    dtype: str


@dataclass(frozen=True)
class Recorded:
    """A run that gave a log."""

    run: Run
    entries: list[Entry]
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Failure:
    """Why an attempt gave no log."""

    kind: str
    reason: str
    skipped: bool = False
    precision_may_help: bool = False
    smaller_batch: int | None = None  # worth trying, after running out of GPU memory


@dataclass(frozen=True, kw_only=True)
class CollectSettings:
    """What `harvest` and `record` share: where logs go, and what simulated code may do."""

    folder: Path
    ops: str | None = None
    values: bool = True
    jobs: int | None = None
    timeout: float | None = None
    resume: bool = False
    force: bool = False
    allow_writes: bool = False  # lets code that we did not write reach the files, though simulated
    allow_network: bool = False  # likewise for servers
