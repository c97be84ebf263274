"""Turn a harvest into the reference logs: one small file of rows, and one of statuses.

    python scripts/make_reference.py HARVEST_FOLDER

It prints the coverage table of docs/models.md.
"""

import sys
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from shapelog.store.status import Status, merged_status_file, read_statuses, write_statuses
from shapelog.store.write import merge_logs

REFERENCE = Path(__file__).parents[1] / "logs" / "reference"
LOG_FILE = "torchbench.parquet"


def print_coverage(statuses: list[Status]) -> None:
    runs = defaultdict(dict)
    for status in statuses:
        runs[status.model][status.mode] = status.precision if status.status == "ok" else "–"
    groups = defaultdict(list)
    for model, modes in runs.items():
        groups[modes["train"], modes["eval"]].append(model)
    print("| train | eval | models | |\n| --- | --- | --: | --- |")
    for (train, evaluate), models in sorted(groups.items(), key=lambda item: -len(item[1])):
        print(f"| {train} | {evaluate} | {len(models)} | {', '.join(models)} |")
    done = [status for status in statuses if status.status == "ok"]
    in_bf16 = {status.model for status in done if status.precision in ("bf16", "amp")}
    print(
        f"\n{len({s.model for s in done})} of {len(runs)} models, {len(in_bf16)} in bf16, ", end=""
    )
    print(f"{sum(status.mode == 'train' for status in done)} in train")


def main(harvest: str) -> None:
    # What a run printed names paths on the machine that made it.
    statuses = [
        replace(s, output="", log_file=s.log_file and LOG_FILE)
        for s in read_statuses(Path(harvest))
    ]
    REFERENCE.mkdir(parents=True, exist_ok=True)
    merge_logs(Path(harvest), REFERENCE / LOG_FILE)
    write_statuses(merged_status_file(REFERENCE), statuses)
    print_coverage(statuses)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if len(sys.argv) == 2 else __doc__)
