"""What a process knows about the run that it has just recorded."""

import sys
from collections.abc import Sequence
from typing import Any

import torch

from shapelog._util.version import __version__
from shapelog.capture.compiled.watch import COMPILER
from shapelog.core.run import Entry, Run, judge_precision, main_device

_MODEL_LIBRARIES = ("transformers", "torchvision", "timm", "diffusers")


def versions() -> dict[str, str]:
    """Those of torch, shapelog and the model libraries that this process has imported."""
    found = {"torch": str(torch.__version__), "shapelog": __version__}
    for name in _MODEL_LIBRARIES:
        # A module that is still being imported may not have its version yet.
        if version := getattr(sys.modules.get(name), "__version__", None):
            found[name] = version
    return found


def describe_run(entries: Sequence[Entry], **known: Any) -> Run:
    """A run with the `known` fields; the rest are read from its calls and from this process."""
    device = known.setdefault("device", main_device(entries))
    has_card = device == "cuda" and torch.cuda.is_available()
    known["versions"] = versions() | known.get("versions", {})
    gpu = torch.cuda.get_device_name() if has_card else None
    return Run(
        gpu=gpu, precision=judge_precision(entries), compilation=COMPILER.compilation(), **known
    )
