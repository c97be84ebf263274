"""Benchmark PyTorch operators on the inputs that real models use."""

import importlib
from typing import TYPE_CHECKING, Any

from shapelog._util.errors import ShapeLogError
from shapelog._util.version import __version__

# Bound now, so that a later import of the module of the same name cannot hide the function.
from shapelog.construct_input import construct_input

if TYPE_CHECKING:
    from shapelog.analysis.diffing import diff
    from shapelog.analysis.estimates import estimate
    from shapelog.analysis.explaining import explain
    from shapelog.api import load, open_logs
    from shapelog.bench.replay.api import benchmark
    from shapelog.capture.recorder import ShapeLog
    from shapelog.core.ops.user_rules import cost_rule
    from shapelog.rebuild.inputs import input_rule

__all__ = [
    "ShapeLog",
    "ShapeLogError",
    "__version__",
    "benchmark",
    "construct_input",
    "cost_rule",
    "diff",
    "estimate",
    "explain",
    "input_rule",
    "load",
    "open_logs",
]

# Imported on first use: `import shapelog` must not pay for torch, pandas or pyarrow.
_LAZY = {
    "ShapeLog": "shapelog.capture.recorder",
    "benchmark": "shapelog.bench.replay.api",
    "cost_rule": "shapelog.core.ops.user_rules",
    "diff": "shapelog.analysis.diffing",
    "estimate": "shapelog.analysis.estimates",
    "explain": "shapelog.analysis.explaining",
    "input_rule": "shapelog.rebuild.inputs",
    "load": "shapelog.api",
    "open_logs": "shapelog.api",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'shapelog' has no attribute {name!r}")
    return getattr(importlib.import_module(_LAZY[name]), name)


def __dir__() -> list[str]:
    return list(__all__)
