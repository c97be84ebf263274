"""Logs and results for the report's tests. Every time and outcome in them is made up."""

import json
from dataclasses import replace
from pathlib import Path

from logs_by_hand import attention, call, mm, relu, tensor

from shapelog.bench.replay.files import write_results
from shapelog.bench.replay.outcomes import Checked
from shapelog.bench.replay.outcomes import Status as Outcome
from shapelog.bench.replay.results import Result
from shapelog.bench.replay.stats import Verdict
from shapelog.cli import run as run_command
from shapelog.core.cards import CARDS
from shapelog.core.ops.brief import brief
from shapelog.core.run import Entry, Run
from shapelog.core.signature import Signature
from shapelog.core.signature.region import Region, Step, variable
from shapelog.store.status import RunStatus, save_status
from shapelog.store.write import write_log

HOSTILE = "<img src=x onerror=alert(1)></script>{{ 1 }}<b>&amp;%{x}#a=b'\"" + "w" * 60
SHARED, WIDE, SMALL = mm(2048, 768, 3072), mm(512, 7680, 64), mm(8, 8, 8, "f32")
# The first two fall on one point of the chart, and the third falls within their circle.
CROWDED = [mm(4096, 1024, 4096), mm(1024, 4096, 4096), mm(4096, 1400, 4096)]
CAUSAL, FULL = attention(512, 512, is_causal=True), attention(256, 256, is_causal=False)
DECODE = attention(1, 4096, is_causal=False)
SMALL_HEADS = call(
    "_scaled_dot_product_flash_attention",
    tensor(2, 4, 128, 64),
    **dict.fromkeys(("query", "key", "value"), tensor(2, 4, 128, 64)),
)
CONV = call(
    "convolution",
    tensor(8, 64, 30, 30),
    input=tensor(8, 3, 32, 32),
    weight=tensor(64, 3, 3, 3),
    stride=(1, 1),
    padding=(0, 0),
    groups=1,
)
MANY = [relu(size, 8) for size in range(1, 41)]


def region(name, rows, steps):
    """Its eager form makes `steps` passes over the tensor."""
    x, member = tensor(rows, 4096), relu(rows, 4096)
    found = Region(
        (Step("y", "neg", (variable("x"),)),), members=((member.op, member.to_json()),) * steps
    )
    return Signature(f"fused.{name}", (("x", x),), (x,), region=found)


# The larger one takes longer, and fusing it saves less.
NORM, GLU = region("rms_norm", 4096, steps=8), region("glu", 20480, steps=2)


def add_run(folder, model, calls, notes=(), **facts):
    """`calls` are counts by signature, or by signature and phase."""
    usual = {"suite": "bench", "mode": "eval", "dtype": "bf16", "precision": "bf16"}
    gpu = CARDS["h100"].name
    run = Run(model=model, device="cuda", gpu=gpu, execution="simulated", **usual | facts)
    keyed = {key if isinstance(key, tuple) else (key, "forward"): n for key, n in calls.items()}
    entries = [Entry(signature, phase, count) for (signature, phase), count in keyed.items()]
    write_log(folder / f"{run.file_stem}.parquet", run, entries)
    add_status(folder, run, "ok", notes=list(notes))


def add_status(folder, run, status, **more):
    facts = {name: getattr(run, name) for name in ("model", "mode", "suite", "execution", "gpu")}
    save_status(folder, run, RunStatus(status=status, run=run.name, **facts, **more))


def write_logs(folder):
    folder.mkdir()
    add_run(folder, "t5", {SHARED: 49, WIDE: 2, FULL: 3, NORM: 10}, caveats=("weights",))
    add_run(folder, "t5", {SHARED: 7, (SHARED, "backward"): 14, SMALL: 5}, mode="train")
    add_run(folder, "t5_large", {SHARED: 258, GLU: 10, **dict.fromkeys(MANY, 1)})
    llm = {**dict(zip(CROWDED, (9, 5, 2), strict=True)), CAUSAL: 4, DECODE: 32, SMALL_HEADS: 1}
    add_run(folder, "chat", llm, suite="llm", mode="decode")
    why = ["bf16 cast: RuntimeError: expected scalar type Float"]
    add_run(folder, "cnn", {CONV: 6}, notes=why, precision="amp")
    add_run(folder, HOSTILE, {mm(3, 5, 7): 1}, caveats=(HOSTILE, "constructor"))
    for model, status, reason in ("gan", "skipped", "has no train mode"), ("rnn", "failed", "boom"):
        run = Run(suite="bench", model=model, mode="train", device="cuda", execution="simulated")
        add_status(folder, run, status, fail_type="ValueError", fail_reason=reason, output=HOSTILE)
    trace = write_trace(folder.parent / "serving.json")
    assert run_command(["import", str(trace), "--logs", str(folder)]) == 0
    return folder


def write_trace(path):
    """One GEMM that took 130 ms, and a CUDA graph that hides as much again."""

    def span(category, name, start, us, **args):
        place = {"pid": 0, "tid": 7} if category == "kernel" else {"pid": 9, "tid": 9}
        return {
            "ph": "X",
            "cat": category,
            "name": name,
            "ts": start,
            "dur": us,
            "args": args,
        } | place

    inputs = {"Input type": ["c10::Half"] * 2, "Input Dims": [[6, 10], [10, 3]]}
    events = [
        span("cpu_op", "aten::mm", 0, 10, **inputs),
        span("cuda_runtime", "cudaLaunchKernel", 2, 2, correlation=1),
        span("kernel", "nvjet_hsh", 100, 130_000, correlation=1, device=0),
        span("cuda_runtime", "cudaGraphLaunch", 20, 2, correlation=2),
        span("kernel", "graphed", 200_000, 130_000, correlation=2, device=0),
    ]
    cards = [{"id": 0, "name": CARDS["h100"].name}]
    path.write_text(json.dumps({"deviceProperties": cards, "traceEvents": events}))
    return path


# For each shape: its calls by model, and the baseline's time in microseconds.
REPLAYED = {
    SHARED: ({"t5_large": 258, "t5": 70}, 134_000),
    WIDE: ({"t5": 2}, 5_000),
    SMALL: ({"t5": 5}, 2),
    mm(9, 9, 9): ({"elsewhere": 1}, 3),
}
# For each kernel and shape: a speed-up, or what went wrong.
KERNELS = {
    "k.py:wrong": ["wrong"] * 4,
    "k.py:partly": [2.0, "wrong", 2.0, "skipped"],
    HOSTILE: ["failed", 1.0, 1.0, 1.0],
    "k.py:slow": [0.5, 0.25, 4.0, 0.5],
    "k.py:fast": [1.25, 1.25, 1.0, 1.25],
}
REASONS = {"wrong": "row 7 differs by 0.31", "failed": HOSTILE, "skipped": "it declined"}


def write_comparison(path, device="cpu"):
    results = []
    for place, (signature, (calls, us)) in enumerate(REPLAYED.items()):
        baseline = Result(
            id=signature.id,
            op=signature.op,
            signature=str(signature),
            shape=brief(signature),
            count=sum(calls.values()),
            models=list(calls),
            model_counts=list(calls.values()),
            impl="aten",
            status=Outcome.OK,
        )
        results.append(timed(baseline, us))
        for position, (impl, outcomes) in enumerate(KERNELS.items(), 1):
            results.append(
                compared(replace(baseline, impl=impl, position=position), us, outcomes[place])
            )
    environment = {"device": device, "device_name": "Made-up 9000", "threads": 4, "torch": "2.9"}
    write_results(path, results, environment)
    return Path(path)


def timed(result, us):
    return replace(result, median_us=us, samples_us=[us], tflops=10 / us, gb_per_s=900 / us**0.8)


def compared(result, baseline_us, outcome):
    if outcome in REASONS:
        traceback = f"Traceback: {HOSTILE}" if outcome == "failed" else None
        return replace(
            result, status=Outcome(outcome), reason=REASONS[outcome], traceback=traceback
        )
    verdict = Verdict.SAME if outcome == 1 else Verdict.FASTER if outcome > 1 else Verdict.SLOWER
    # As in a real replay, the paired ratio is not quite the ratio of the two medians.
    result = timed(result, 0.9 * baseline_us / outcome)
    bounds = {"speedup_low": 0.95 * outcome, "speedup_high": 1.05 * outcome}
    return replace(result, speedup=outcome, verdict=verdict, checked=Checked.FULL, **bounds)
