"""Import a folder of profiler traces, and count their ops and GPU time again without shapelog.

    python -m scripts.validate.traces FOLDER

The importer finds a kernel's op by where its launch lies in a tree of events. This script goes by
the profiler's `External id`, and builds no tree. It exits with 1 if the two disagree on a trace.
"""

import bisect
import gzip
import json
import math
import re
import sys
import tempfile
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq

from scripts.common import shapelog

# A dispatch mode sees these ops themselves, unless one of them is called by another.
COMPARED = re.compile(
    r"aten::(mm|addmm|bmm|baddbmm|convolution(_backward)?|native_layer_norm(_backward)?|_softmax"
    r"|gelu|silu|_scaled_dot_product_(flash|efficient|cudnn)_attention(_backward)?)|triton_\w+"
)
ANY_OP = re.compile(r"(?!profiler::|prim::)\w+::\w+|triton_\w+")
ON_GPU = ("kernel", "gpu_memcpy", "gpu_memset", "memcpy", "memset")
LAUNCHES = ("cuda_runtime", "cuda_driver", "runtime")

Event = dict[str, Any]


@dataclass
class Counted:
    calls: Counter[str] = field(default_factory=Counter)  # of the compared ops
    us: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    us_in_ops: float = 0  # launched by any op, compared or not
    total_us: float = 0


class Outermost:
    """The events of some names that lie within no other such event."""

    def __init__(self, ops: list[Event], names: re.Pattern[str]) -> None:
        self.by_thread: defaultdict[Any, list[Event]] = defaultdict(list)
        for op in sorted(ops, key=lambda op: (op["ts"], -op["dur"])):
            if names.fullmatch(op["name"]) and "Input type" in op["args"] and not self.around(op):
                self.by_thread[op["tid"]].append(op)

    def around(self, event: Event) -> Event | None:
        spans, middle = self.by_thread[event["tid"]], event["ts"] + event["dur"] / 2
        before = bisect.bisect_right(spans, middle, key=lambda span: span["ts"])
        if before and middle < spans[before - 1]["ts"] + spans[before - 1]["dur"]:
            return spans[before - 1]
        return None


def events_of(path: Path) -> defaultdict[str, list[Event]]:
    data = path.read_bytes()
    document = json.loads(gzip.decompress(data) if path.suffix == ".gz" else data, strict=False)
    by_category = defaultdict(list)
    for event in document["traceEvents"]:
        if event.get("ph") == "X":
            by_category[str(event.get("cat")).lower()].append({"args": {}, **event})
    return by_category


def count_trace(path: Path) -> Counted:
    events, counted = events_of(path), Counted()
    ops = events["cpu_op"] + events["operator"]
    for op in ops:  # a log leaves out the number that Inductor gives each kernel
        op["name"] = re.sub(r"^(triton_\w+_fused\w*)_\d+$", r"\1", op["name"])
    compared, any_op = Outermost(ops, COMPARED), Outermost(ops, ANY_OP)
    counted.calls.update(op["name"] for spans in compared.by_thread.values() for op in spans)
    by_id = {op["args"].get("External id"): op for op in ops}
    launches = {e["args"].get("correlation"): e for kind in LAUNCHES for e in events[kind]}
    for kernel in (event for kind in ON_GPU for event in events[kind]):
        counted.total_us += kernel["dur"]
        external, correlation = (kernel["args"].get(key) for key in ("External id", "correlation"))
        launch = launches.get(correlation)
        if launch and "GraphLaunch" in launch["name"]:
            continue
        # Older profilers put the correlation id in both fields, and then only the launch tells.
        origin = by_id.get(external, launch) if external and external != correlation else launch
        if origin and any_op.around(origin):
            counted.us_in_ops += kernel["dur"]
        if origin and (op := compared.around(origin)):
            counted.us[op["name"]] += kernel["dur"]
    return counted


def count_log(rows: list[dict[str, Any]]) -> tuple[Counted, set[str]]:
    """Also gives the ops whose mean time, taken for every call, is more than the trace saw."""
    counted, partly_timed = Counted(), set()
    for row in rows:
        us = (row["measured_us"] or 0) * row["count"]
        namespace, name = row["op"].split(".")[:2]
        name = name if namespace in ("triton", "inductor") else f"{namespace}::{name}"
        counted.total_us += us
        if "kernel-only" in row["caveats"]:
            continue
        counted.us_in_ops += us
        if "partly-timed" in row["caveats"]:
            partly_timed.add(name)
        if COMPARED.fullmatch(name):
            counted.calls[name] += row["count"]
            counted.us[name] += us
    return counted, partly_timed


def disagreements(trace: Counted, rows: list[dict[str, Any]], report: dict[str, Any]) -> list[str]:
    log, partly_timed = count_log(rows)
    pairs = {f"calls of {op}": (trace.calls[op], log.calls[op]) for op in trace.calls | log.calls}
    faults = [f"{what}: {a} in the trace, {b} logged" for what, (a, b) in pairs.items() if a != b]
    reported_us = (report["gpu_time_us"] or 0) * (report["logged_share"] or 0)
    times = {op: (trace.us[op], log.us[op]) for op in set(trace.calls) - partly_timed}
    times["all kernels"] = trace.total_us, report["gpu_time_us"] or 0
    times["ops, as reported"] = trace.us_in_ops, reported_us - (log.total_us - log.us_in_ops)
    if not partly_timed:
        times["ops, in the rows"] = trace.us_in_ops, log.us_in_ops
    for what, (counted, logged) in times.items():
        if not math.isclose(counted, logged, rel_tol=1e-6, abs_tol=0.01):
            faults.append(f"time of {what}: {counted:,.2f} us in the trace, {logged:,.2f} logged")
    return faults


def main(folder: str) -> int:
    paths = sorted(p for p in Path(folder).rglob("*") if p.name.endswith((".json", ".json.gz")))
    if not paths:
        sys.exit(f"{folder} holds no traces")
    with tempfile.TemporaryDirectory() as logs:
        reports = shapelog("import", *paths, "--logs", logs)
        columns = ["model", "op", "count", "measured_us", "caveats"]
        tables = [pq.read_table(file, columns=columns) for file in Path(logs).glob("*.parquet")]
    rows = [row for table in tables for row in table.to_pylist()]
    agreeing = compared_calls = 0
    for report in reports:
        name = Path(report["file"]).name
        if report["status"] != "ok":
            print(f"{name}: {report['reason']}")
            continue
        trace = count_trace(Path(report["file"]))
        faults = disagreements(trace, [r for r in rows if r["model"] == report["model"]], report)
        share = "no GPU time"
        if report["gpu_time_us"]:
            share = f"{report['logged_share']:.1%} of {trace.total_us / 1000:,.2f} ms"
        print(f"{name}: {report['gpu']}, {report['calls']:,} calls, {share}", end="")
        print(f", missing {report['missing_us']}" if report["missing_us"] else "")
        for fault in faults:
            print(f"    {fault}")
        agreeing += not faults
        compared_calls += trace.calls.total()
    print(f"{agreeing} of {len(reports)} traces agree, on {compared_calls:,} compared calls")
    return int(agreeing < len(reports))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
