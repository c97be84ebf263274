"""A checkout of pytorch/benchmark, driven through its own `Model` classes."""

import importlib.util
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from shapelog._util.errors import ShapeLogError
from shapelog.collect.suites.protocol import ModelStep, Request

_EXTENDED_LISTS = ("huggingface_models_list.txt", "timm_models_list.txt")


def _is_checkout(folder: Path) -> bool:
    return (folder / "torchbenchmark" / "models").is_dir()


def find_checkout(given: Path | None) -> Path | None:
    """The named checkout, else `$TORCHBENCH_DIR`, else an importable one."""
    if named := given or os.environ.get("TORCHBENCH_DIR"):
        folder = Path(named).expanduser().resolve()
        if not _is_checkout(folder):
            source = "--torchbench" if given else "$TORCHBENCH_DIR"
            raise ShapeLogError(
                f"{named} has no torchbenchmark/models; "
                f"point {source} at a checkout of github.com/pytorch/benchmark"
            )
        return folder
    spec = importlib.util.find_spec("torchbenchmark")
    if spec is None or spec.origin is None:
        return None
    folder = Path(spec.origin).resolve().parents[1]
    # PyPI has another project of this name, and an installed copy lacks files that it needs.
    complete = (folder / "torchbenchmark/util/model.py").exists() and (folder / "utils").is_dir()
    return folder if _is_checkout(folder) and complete else None


def find_detectron2(given: Path | None = None) -> Path | None:
    """The named checkout, else `$DETECTRON2_DIR`. None leaves it to an installed detectron2."""
    named = given or os.environ.get("DETECTRON2_DIR")
    if not named:
        return None
    folder = Path(named).expanduser().resolve()
    if not ((folder / "detectron2/model_zoo").is_dir() and (folder / "configs").is_dir()):
        source = "--detectron2" if given else "$DETECTRON2_DIR"
        raise ShapeLogError(
            f"{named} lacks detectron2/model_zoo or configs; "
            f"point {source} at a checkout of github.com/facebookresearch/detectron2"
        )
    return folder


@dataclass
class Torchbench:
    """The models of a checkout of pytorch/benchmark."""

    checkout: Path
    detectron2: Path | None = field(default_factory=find_detectron2)
    name: str = "torchbench"

    def _packages(self, folder: str) -> list[str]:
        found = (self.checkout / "torchbenchmark" / folder).glob("*/__init__.py")
        return sorted((path.parent.name for path in found), key=str.lower)

    def models(self) -> list[str]:
        return self._packages("models")

    def other_models(self) -> list[str]:
        names = self._packages("canary_models")
        for listing in _EXTENDED_LISTS:
            path = self.checkout / "userbenchmark/dynamo/dynamobench" / listing
            if path.exists():
                names += re.findall(r"^[^\s,]+", path.read_text(), re.MULTILINE)
        return names

    def package_of(self, model: str) -> str | None:
        """The model's folder under `torchbenchmark`. Extended models have none."""
        for folder in ("models", "canary_models"):
            if model in self._packages(folder):
                return f"{folder}/{model}"
        return None

    def takes_seq_len(self, model: str) -> bool:
        return False

    def libraries(self, models: Sequence[str]) -> list[str]:
        if len(models) < 3:
            return []
        return ["torchvision", "timm", "transformers.modeling_utils"]

    def check(self, request: Request) -> None:
        """Its names are all known from its files."""

    def build(self, request: Request, device: str) -> ModelStep:
        from shapelog.collect.suites.torchbench import adapter

        package = self.package_of(request.model)
        workload = adapter.build(self.checkout, package, request, device, self.detectron2)
        workload.versions["torchbench"] = _commit(self.checkout)
        if self.detectron2 and "detectron2" in sys.modules:
            workload.versions["detectron2"] = _commit(self.detectron2)
        return workload

    def bf16_obstacle(self, request: Request) -> str | None:
        from shapelog.collect.suites.torchbench.quirks import quirks_of

        return quirks_of(request.model).bf16_obstacles.get(request.mode)

    def adjustable_batch_size(self, request: Request) -> int | None:
        from shapelog.collect.suites.torchbench import adapter

        return adapter.adjustable_batch_size(self.package_of(request.model), request)


def _commit(checkout: Path) -> str:
    if not (checkout / ".git").exists() or not shutil.which("git"):
        return "unknown"
    command = ["git", "-C", str(checkout), "rev-parse", "HEAD"]
    answer = subprocess.run(command, capture_output=True, text=True)
    return answer.stdout.strip() if answer.returncode == 0 else "unknown"
