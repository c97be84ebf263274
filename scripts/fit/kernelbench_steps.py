"""The problems that KernelBench timed on an H100, and logs of them from the simulated GPU.

    python -m scripts.fit.kernelbench_steps GPU_TIMES CACHE KERNELBENCH

KERNELBENCH is a checkout at the commit that `kernelbench/times.csv` names.
"""

import contextlib
import csv
import hashlib
import os
import runpy
import sys
from dataclasses import dataclass
from pathlib import Path

from shapelog.collect.target import Target
from shapelog.core.cards import CARDS

SAMPLED = 30  # problems, which are judged both eager and compiled, and are in no fit


@dataclass(frozen=True)
class Problem:
    path: str
    is_compiled: bool
    us: float
    is_sampled: bool

    @property
    def held_out(self) -> bool:
        return self.is_sampled or _digest(self.path) % 3 == 0

    def log(self, cache: Path) -> Path:
        return cache / f"kernelbench-{_digest(self.path) % 10**12}-{self.is_compiled}.parquet"


def _digest(path: str) -> int:
    return int(hashlib.sha256(path.encode()).hexdigest(), 16)


def published(folder: Path) -> list[Problem]:
    """The sample, and in eager mode also all that have a convolution in their names."""
    with (folder / "kernelbench/times.csv").open(newline="") as file:
        rows = sorted(csv.DictReader(file), key=lambda row: _digest(row["problem"]))
    problems = []
    for place, row in enumerate(row for row in rows if row["eager_ms"] and row["compiled_ms"]):
        if (is_sampled := place < SAMPLED) or "conv" in row["problem"].lower():
            problems.append(
                Problem(row["problem"], False, 1e3 * float(row["eager_ms"]), is_sampled)
            )
        if is_sampled:
            problems.append(Problem(row["problem"], True, 1e3 * float(row["compiled_ms"]), True))
    return sorted(problems, key=lambda problem: problem.is_compiled)


def _record(problem: Problem, checkout: Path, cache: Path) -> None:
    """In fp32, without gradients, and with the modules left in training mode."""
    import torch

    from shapelog import ShapeLog
    from shapelog.capture.simulator.session import simulation

    with simulation(lambda caveat: None), torch.no_grad():
        names = runpy.run_path(str(checkout / problem.path))
        with torch.device("cuda"):
            model, inputs = names["Model"](*names["get_init_inputs"]()), names["get_inputs"]()
        if problem.is_compiled:
            torch.compiler.reset()
            model = torch.compile(model)
        with ShapeLog(problem.log(cache)):
            model(*inputs)


def main(folder: Path, cache: Path, checkout: Path) -> None:
    from shapelog.capture.simulator import runtime

    os.environ.update(Target("cuda", True, CARDS["h100"]).environment())
    runtime.load(CARDS["h100"])
    for problem in published(folder):
        if not problem.log(cache).exists():
            try:
                with contextlib.redirect_stdout(sys.stderr):
                    _record(problem, checkout, cache)
            except Exception as error:  # whatever a problem's own code raises
                problem.log(cache).unlink(missing_ok=True)
                print(f"left out {problem.path}: {error!r:.200}", file=sys.stderr)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
