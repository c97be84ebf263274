"""Harvest the LLM runs of the reference logs, on the simulated H100.

    python -m scripts.reference.llm_grid FOLDER [--resume]

Exits with 1 if any run fails.
"""

import argparse
import sys
from dataclasses import replace
from pathlib import Path

from shapelog.cli.output import emit, with_progress
from shapelog.collect.harvest.models import harvest
from shapelog.collect.harvest.plan import plan_jobs
from shapelog.collect.job import CollectSettings, Job
from shapelog.collect.suites import find_suite
from shapelog.collect.target import resolve_target
from shapelog.report.runs import status_summary, status_table

# By whether the bf16 weights fit on one 80 GB card.
SMALL = "llama3_8b,qwen3_8b,qwen3_30b_a3b,gemma3_27b,gpt_oss_20b"
LARGE = "llama3_70b,mixtral_8x7b,deepseek_v3"
TEXT = f"{SMALL},{LARGE}"
FOUR_BITS = "qwen3_8b_awq,llama3_70b_gptq"
REGIONS = "*MLP", "*Attention", "*Experts"
COMPILED = [("llama3_8b,qwen3_8b,llama3_70b", "train", "bf16", 8, [(1, 4096)])]

# Each row is: models, mode, dtype, TP, and the batch size and length of each run.
# The slowest come first, so that no worker is left alone at the end.
GRID = [
    (TEXT, "train", "bf16", 8, [(1, 4096)]),
    ("llama3_8b,mixtral_8x7b", "train", "fp8", 8, [(1, 8192)]),
    ("llama3_8b,llama3_70b,mixtral_8x7b", "train", "bf16", 8, [(1, 8192)]),
    ("llama3_8b,qwen3_8b", "train", "bf16", 1, [(1, 4096), (1, 8192)]),
    (LARGE, "prefill", "fp8", 8, [(1, 2048)]),
    (LARGE, "decode", "fp8", 8, [(1, 8192), (128, 2048)]),
    (SMALL, "prefill", "fp8", 1, [(1, 2048)]),
    (SMALL, "decode", "fp8", 1, [(1, 8192), (128, 2048)]),
    (TEXT, "prefill", "bf16", 8, [(1, 512), (1, 8192), (1, 32768)]),
    (TEXT, "decode", "bf16", 8, [(1, 8192), (32, 8192), (256, 2048)]),
    (LARGE, "prefill", "bf16", 1, [(1, 2048)]),
    (LARGE, "decode", "bf16", 1, [(16, 8192)]),
    (SMALL, "prefill", "bf16", 1, [(1, 512), (1, 2048), (1, 8192), (1, 32768)]),
    (SMALL, "decode", "bf16", 1, [(1, 8192), (8, 32768), (64, 2048), (256, 512)]),
    (FOUR_BITS, "prefill", "bf16", 1, [(1, 2048)]),
    (FOUR_BITS, "decode", "bf16", 1, [(1, 8192), (64, 2048)]),
    ("qwen3_vl_8b", "prefill", "bf16", 1, [(1, 2048)]),
    ("qwen3_vl_8b", "decode", "bf16", 1, [(64, 2048)]),
    ("flux1_dev", "eval", "bf16", 1, [(1, 512)]),
]


def grid_jobs(grid: list[tuple], compile: bool) -> list[Job]:
    suite, jobs = find_suite("llm"), []
    for models, mode, dtype, tp, sizes in grid:
        for size in sizes:
            jobs += plan_jobs(suite, models, mode, dtype, *map(str, (*size, tp)), compile=compile)
    return jobs


def main() -> int:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("folder", type=Path, help="Add the logs to this folder.")
    parser.add_argument("--resume", action="store_true", help="Skip the runs that it holds.")
    arguments = parser.parse_args()
    settings = CollectSettings(folder=arguments.folder, timeout=900, resume=arguments.resume)
    statuses = []
    for jobs, changes in (
        (grid_jobs(GRID, compile=False), {"regions": REGIONS}),
        (grid_jobs(COMPILED, compile=True), {"eager": False}),
    ):
        runs = harvest(jobs, resolve_target("sim:h100"), replace(settings, **changes))
        statuses += with_progress(runs, len(jobs), "run")
    missing = [status for status in statuses if status.status != "ok"]
    if missing:
        emit(status_table(missing))
    emit(status_summary(statuses))
    return int(bool(missing))


if __name__ == "__main__":
    sys.exit(main())
