"""A checkout of pytorch/benchmark, driven through its own `Model` classes."""

import importlib.util
import os
import re
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from shapelog.errors import ShapeLogError
from shapelog.suites.protocol import Request, Workload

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


@dataclass
class Torchbench:
    checkout: Path
    name: str = "torchbench"

    def _packages(self, folder: str) -> list[str]:
        found = (self.checkout / "torchbenchmark" / folder).glob("*/__init__.py")
        return sorted((path.parent.name for path in found), key=str.lower)

    def models(self) -> list[str]:
        return self._packages("models")

    def other_models(self) -> list[str]:
        lists = (self.checkout / "userbenchmark/dynamo/dynamobench" / n for n in _EXTENDED_LISTS)
        text = "\n".join(path.read_text() for path in lists if path.exists())
        return [*self._packages("canary_models"), *re.findall(r"^[^\s,]+", text, re.MULTILINE)]

    def package_of(self, model: str) -> str | None:
        """The model's folder under `torchbenchmark`. Extended models have none."""
        folders = (f for f in ("models", "canary_models") if model in self._packages(f))
        return next((f"{folder}/{model}" for folder in folders), None)

    def takes_seq_len(self, model: str) -> bool:
        return False

    def libraries(self, models: Sequence[str]) -> list[str]:
        if len(models) < 3:
            return []
        return ["torchvision", "timm", "transformers.modeling_utils"]

    def check(self, request: Request) -> None:
        """Its names are all known from its files."""

    def build(self, request: Request, device: str) -> Workload:
        from shapelog.suites.torchbench import adapter

        workload = adapter.build(self.checkout, self.package_of(request.model), request, device)
        workload.versions["torchbench"] = self._commit()
        return workload

    def adjustable_batch_size(self, request: Request) -> int | None:
        from shapelog.suites.torchbench import adapter

        return adapter.adjustable_batch_size(self.package_of(request.model), request)

    def _commit(self) -> str:
        if not (self.checkout / ".git").exists():
            return "unknown"
        try:
            command = ["git", "-C", str(self.checkout), "rev-parse", "HEAD"]
            return subprocess.run(
                command, capture_output=True, text=True, check=True
            ).stdout.strip()
        except (OSError, subprocess.CalledProcessError):
            return "unknown"
