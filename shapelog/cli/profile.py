"""The `profile` command."""

import dataclasses
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from shapelog._util.errors import ShapeLogError
from shapelog._util.text import duration, plural, printable
from shapelog.bench.replay.outcomes import Status
from shapelog.bench.replay.settings import Settings
from shapelog.cli import options
from shapelog.cli.output import emit, note, print_json

if TYPE_CHECKING:
    from shapelog.bench.profile.findings import Findings
    from shapelog.bench.replay.results import Result

MODEL_HELP = "Name one model, as `shapelog models` lists them, or as timm:NAME or hf:ID."


def profile(
    model: Annotated[str, Argument(metavar="MODEL", help=MODEL_HELP, show_default=False)],
    suite: options.SuiteName = "auto",
    torchbench: options.Checkout = None,
    mode: Annotated[
        str, Option(metavar="M", help="Run the model in this mode, such as train, eval or decode.")
    ] = "train",
    device: options.RealDevice = "auto",
    dtype: Annotated[
        str | None,
        Option(metavar="T", help="Run in this dtype, and not bf16 on a GPU or fp32 on a CPU."),
    ] = None,
    batch_size: Annotated[
        int | None, Option(min=1, metavar="N", help="Use this batch size, not the model's own.")
    ] = None,
    seq_len: Annotated[
        int | None, Option(min=1, metavar="N", help="Give a text model this many tokens.")
    ] = None,
    steps: Annotated[int, Option(min=1, metavar="N", help="Measure this many steps.")] = 5,
    warmup: Annotated[
        int, Option(min=1, metavar="N", help="Run this many steps before measuring.")
    ] = 2,
    threads: options.Threads = Settings.threads,
    signatures: Annotated[
        bool, Option("--signatures", help="Show a row for each signature, not for each op.")
    ] = False,
    top: options.Rows = None,
    compile: Annotated[
        bool, Option("--compile", help="Run under torch.compile, and report its graphs.")
    ] = False,
    trace: Annotated[
        Path | None, Option(metavar="FILE.json", help="Save a Chrome trace of one step.")
    ] = None,
    replay: Annotated[
        bool, Option("--replay", help="Also replay each call, and show count × replay time.")
    ] = False,
    budget: Annotated[
        float, Option(min=0, metavar="SECONDS", help="Allow this much time for --replay.")
    ] = 120,
    json: options.Json = False,
) -> int:
    """Run one model for real, and show where its time goes."""
    from shapelog.bench.profile import plan as profiling
    from shapelog.bench.profile.findings import ProfilePlan
    from shapelog.collect.harvest.plan import plan_jobs
    from shapelog.collect.suites import find_suite
    from shapelog.process.workers import WorkerFailure
    from shapelog.process.workers.gpus import real_device
    from shapelog.report.profiles import graph_table, usage_table

    if compile and (replay or signatures):
        raise ShapeLogError("compiled code has no calls to list or replay; leave out --compile")
    device = real_device(device)
    dtype = dtype or ("bf16" if device == "cuda" else "fp32")
    sizes = (str(size) if size else None for size in (batch_size, seq_len))
    jobs = plan_jobs(find_suite(suite, torchbench), model, mode, dtype, *sizes)
    if len(jobs) != 1:
        raise ShapeLogError(f"that names {len(jobs)} runs; name one model and one mode")
    place = "the GPU" if device == "cuda" else f"the CPU with {plural(threads, 'thread')}"
    note(f"running {model} {mode} for real on {place}, in {dtype}")
    plan = ProfilePlan(
        device=device, steps=steps, warmup=warmup, threads=threads, compile=compile, trace=trace
    )
    try:
        findings = profiling.profile(jobs[0], plan)
    except WorkerFailure as failure:
        note(printable(f"failed: {failure}; try another --dtype, or a smaller --batch-size"))
        return 1

    replayed = []
    if compile and json:
        print_json(map(dataclasses.asdict, findings.graphs))
    elif compile:
        emit(graph_table(findings.graphs))
    else:
        if replay:
            replayed = _replay(findings, model, profiling.replay_settings(plan, budget))
        medians = {r.id: r.median_us for r in replayed if r.median_us} if replay else None
        rows = profiling.records(findings.usages, signatures, medians)
        shown = rows[: options.rows_shown(top, json, len(rows), "rows")]
        if json:
            print_json(shown)
        elif shown:
            emit(usage_table(shown))
    if findings.failure:
        note(printable(f"failed: {findings.failure}"))
        return 1
    step = profiling.mean_and_deviation(findings.step_us)
    summary = (
        f"one step, batch {findings.batch_size}, unprofiled: mean {duration(step['mean_us'])}, "
        f"std {duration(step['std_us'])}, over {plural(steps, 'step')}"
    )
    if json:
        note(summary)
    else:
        emit(summary)
    compile_failed = any(graph.fail_type for graph in findings.graphs)
    return int(compile_failed or any(result.status == Status.FAILED for result in replayed))


def _replay(findings: "Findings", model: str, settings: Settings) -> list["Result"]:
    from shapelog.bench.profile.plan import replay_usages

    with closing(replay_usages(findings.usages, model, settings)) as batches:
        replayed = [result for [result] in batches]
    for result in replayed:
        if result.status == Status.FAILED:
            note(printable(f"replay of {result.id} failed: {result.reason}"))
    if missed := sum(result.status == Status.SKIPPED for result in replayed):
        note(f"{missed} of {len(replayed)} signatures were not replayed; see --budget")
        note("`replay` and `ratio` count only those that were")
    return replayed
