"""How many wrong Triton kernels `replay --check-only` catches with no GPU.

    python -m scripts.bench.triton_mutants [--only TEXT]

Each kernel of `mutants/on_gpu.py` is checked in bf16 for an H100. It exits with 1 if under 95% of
the wrong kernels are caught, or a right one is refused.
"""

import argparse
import functools
import sys
import tempfile
from collections import Counter
from pathlib import Path

import torch

import shapelog
from scripts.bench.mutants.on_gpu import MUTANTS, OnGpu
from scripts.bench.mutants.subject import RIGHT

LEAST_CAUGHT = 0.95


def verdict(mutant: OnGpu, folder: Path) -> tuple[str, str | None]:
    """Its row's status and reason."""
    log = folder / "call.parquet"
    with shapelog.ShapeLog(log, specific_ops="mm,_softmax,add"):
        mutant.call(functools.partial(torch.empty, dtype=torch.bfloat16, device="meta"))
    options = {"logs": log, "device": "cpu", "on": "h100", "check_only": True, "in_process": True}
    row = shapelog.benchmark("all", mutant.kernel, **options).iloc[-1]
    return row["status"], row["reason"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="Try only kernels with this in their name.")
    only = parser.parse_args().only
    tried, refused = Counter(), Counter()
    with tempfile.TemporaryDirectory() as folder:
        for mutant in (mutant for mutant in MUTANTS if only in f"{mutant.kind} {mutant.name}"):
            status, reason = verdict(mutant, Path(folder))
            print(f"{mutant.kind}: {mutant.name}: {status} ({reason})", flush=True)
            tried[mutant.kind] += 1
            refused[mutant.kind] += (
                status != "ok" if mutant.kind == RIGHT else status in ("wrong", "failed")
            )
    print()
    for kind, count in tried.items():
        print(f"{kind:18}{refused[kind]:>3} of {count} refused")
    del tried[RIGHT]
    sys.exit(bool(refused.pop(RIGHT, 0)) or refused.total() < LEAST_CAUGHT * tried.total())


if __name__ == "__main__":
    main()
