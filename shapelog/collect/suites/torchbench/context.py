"""What the stand-ins for one run share."""

from dataclasses import dataclass, field
from pathlib import Path

from shapelog.collect.suites.protocol import Request


@dataclass(kw_only=True)
class Context:
    """What the stand-ins for one torchbench model need to know of its run."""

    request: Request
    device: str
    package: Path  # `torchbenchmark`, in the mirror
    detectron2: Path | None = None  # a checkout; without one, it must be installed
    caveats: set[str] = field(default_factory=set)  # each stand-in adds its own when it is used
