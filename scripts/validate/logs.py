"""Verify every signature of the reference logs, or of a folder of other tools' logs.

    python -m scripts.validate.logs [FOLDER]

Exits with 1 if too few verify, or if an imported call with indices was not really run.
"""

import sys
import tempfile
from collections import Counter
from pathlib import Path

from scripts.common import shapelog
from shapelog.query.select import Selection, select
from shapelog.store.places import locate

MAX_BYTES = 256 << 20


def main(source: str | None = None) -> int:
    with tempfile.TemporaryDirectory() as scratch:
        logs = Path(scratch) if source else locate("reference")
        if source:
            files = [row for row in shapelog("import", source, "--logs", logs) if row["calls"]]
            print(f"{sum(row['calls'] for row in files):,} calls from {len(files)} files")
        verdicts = shapelog("verify", "--logs", logs)
        signatures = {t.signature.id: t.signature for t in select(logs, Selection()).call_stats()}
    print(dict(Counter(row["status"] for row in verdicts)))
    misses = [row for row in verdicts if row["status"] not in ("ran", "shape-only")]
    indexed = [
        row
        for row in verdicts
        if any(t.dtype in ("i32", "i64") for t in signatures[row["id"]].input_tensors)
        and signatures[row["id"]].footprint < MAX_BYTES
    ]
    unrun = [row for row in indexed if row["status"] != "ran"]
    for (op, reason), count in Counter((r["op"], r["reason"]) for r in misses + unrun).most_common(
        30
    ):
        print(f"{count:5} {op}: {reason}")
    share = 1 - len(misses) / len(verdicts)
    print(f"{len(verdicts) - len(misses):,} of {len(verdicts):,} signatures verify ({share:.2%})")
    print(
        f"{len(indexed) - len(unrun):,} of {len(indexed):,} with indices, under 256 MiB, really ran"
    )
    return int(share < 0.995 or bool(unrun) if source else share < 0.999)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
