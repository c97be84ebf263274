"""The `verify` command."""

import dataclasses
from collections import Counter
from typing import Annotated

from typer import Option

from shapelog.cli import options
from shapelog.cli.output import emit, print_json, with_progress


@options.reads_logs
def verify(
    read: options.Reader,
    ops: options.Ops = "all",
    device: options.RealDevice = "auto",
    max_bytes: Annotated[
        float | None,
        Option(
            min=0,
            metavar="N",
            help="Check larger calls by shape alone. The default is 512 MiB, or 4 GiB on a GPU.",
        ),
    ] = None,
    max_flops: Annotated[
        float | None,
        Option(
            min=0,
            metavar="N",
            help="Check costlier calls by shape alone. The default is 1e9, or 1e14 on a GPU.",
        ),
    ] = None,
    imports: options.Imports = None,
    jobs: Annotated[
        int | None,
        Option(min=1, help="Run this many workers at once. The default is one per core or GPU."),
    ] = None,
    timeout: Annotated[
        float, Option(min=0.001, metavar="SECONDS", help="Fail a call that takes this long.")
    ] = 120,
    json: options.Json = False,
) -> int:
    """Rebuild each signature, run it once, and check its outputs against the log."""
    from shapelog._util.text import plural, table
    from shapelog.process.workers.gpus import real_device
    from shapelog.rebuild.verify import STATUSES, Bounds, verify

    device = real_device(device)
    signatures = [stats.signature for stats in read(ops).call_stats()]
    bounds = Bounds.for_device(device, max_bytes, max_flops, timeout)
    checks = verify(signatures, device, bounds, imports or (), jobs)
    verdicts = sorted(with_progress(checks, len(signatures), "call"), key=lambda v: (v.op, v.id))
    counts = Counter(verdict.status for verdict in verdicts)
    if json:
        print_json(map(dataclasses.asdict, verdicts))
    else:
        rows = [[v.id, v.op, v.status, v.reason] for v in verdicts if v.status in STATUSES[2:]]
        emit(table(["id", "op", "status"], rows, elastic=["op"]) if rows else [])
        totals = ", ".join(f"{counts[status]:,} {status}" for status in STATUSES)
        emit(f"{plural(len(verdicts), 'signature')} on {device}: {totals}")
    return int(counts["failed"] > 0 or not signatures)
