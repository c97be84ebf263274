"""What passes between a harvest and its workers."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shapelog.collect.suites import Request, Suite
from shapelog.core.run import Entry, Run

DTYPES = ("bf16", "fp16", "fp32", "amp", "fp8")


@dataclass(frozen=True, kw_only=True)
class Recording:
    """How calls are recorded."""

    device: str
    simulated: bool
    ops: str | None = None
    regions: tuple[str, ...] = ()  # the classes of modules that are logged as regions
    values: bool = True
    eager: bool = True  # whether Inductor is turned off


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
    regions: tuple[str, ...] = ()  # the classes of modules that are logged as regions
    values: bool = True
    eager: bool = True  # whether Inductor is turned off
    jobs: int | None = None
    timeout: float | None = None
    resume: bool = False
    force: bool = False
    allow_writes: bool = False  # lets code that we did not write reach the files, though simulated
    allow_network: bool = False  # likewise for servers

    def recording(self, device: str, simulated: bool) -> Recording:
        shared: dict[str, Any] = {"ops": self.ops, "regions": self.regions, "values": self.values}
        return Recording(device=device, simulated=simulated, eager=self.eager, **shared)


def missing_regions(classes: Iterable[str], entries: Iterable[Entry]) -> list[str]:
    """A note for each class, other than a glob, of which no module was logged."""
    logged = {entry.signature.op for entry in entries}
    return [
        f"no region.{name} was logged, as no module of that class ran eagerly"
        for name in classes
        if name.isidentifier() and f"region.{name}" not in logged
    ]
