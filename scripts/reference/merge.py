"""Turn harvests into the reference logs: a small file of rows for each suite, and one of statuses.

    python -m scripts.reference.merge FOLDER_THAT_HOLDS_torchbench_AND_llm
    python -m scripts.reference.merge --migrate

The first prints the coverage table of docs/validation.md. The second only brings the existing logs
up to date with a new format or new cost rules, so that reading them stays quick.
"""

import argparse
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from shapelog.store.migrate import migrate
from shapelog.store.status import RunStatus, merged_status_file, read_statuses, write_statuses
from shapelog.store.write import merge_logs

REFERENCE = Path(__file__).parents[2] / "logs" / "reference"
SUITES = ("torchbench", "llm")


def print_coverage(statuses: list[RunStatus]) -> None:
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
    models = {status.model for status in done}
    trained = sum(status.mode == "train" for status in done)
    print(f"\n{len(models)} of {len(runs)} models, {len(in_bf16)} in bf16, {trained} in train")


def main(harvest: str) -> None:
    REFERENCE.mkdir(parents=True, exist_ok=True)
    statuses = []
    for suite in SUITES:
        folder, file = Path(harvest, suite), f"{suite}.parquet"
        merge_logs(folder, REFERENCE / file)
        # What a run printed names paths on the machine that made it.
        statuses += [
            replace(status, output="", log_file=status.log_file and file)
            for status in read_statuses(folder)
        ]
    write_statuses(merged_status_file(REFERENCE), statuses)
    print_coverage([status for status in statuses if status.suite == "torchbench"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("harvest", nargs="?", help="Take a logs folder for each suite from here.")
    source.add_argument("--migrate", action="store_true", help="Update the existing logs.")
    arguments = parser.parse_args()
    if arguments.migrate:
        for path in REFERENCE.glob("*.parquet"):
            migrate(path)
    else:
        main(arguments.harvest)
