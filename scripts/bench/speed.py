"""shapelog's own speed, as ratios of CPU time taken in one run.

    python -m scripts.bench.speed [recording] [commands] [scaling] [harvest] [step] [extras]

Exits with 1 if a figure misses its target.
"""

import argparse
import contextlib
import gc
import itertools
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
import tracemalloc
from collections.abc import Callable, Iterator
from pathlib import Path
from unittest import mock

import torch
from torch import nn

from scripts.bench.targets import Figure, measure, parse_names
from scripts.common import SHAPELOG, shapelog
from shapelog import ShapeLog, load
from shapelog._torch import internals
from shapelog.capture.recorder import Recorder
from shapelog.cli import run as run_command
from shapelog.collect.context import recording_context
from shapelog.collect.harvest import attempt
from shapelog.collect.harvest.models import libraries
from shapelog.collect.harvest.plan import plan_jobs
from shapelog.collect.job import Job, Recorded, Recording
from shapelog.collect.suites import Request, find_suite, precision
from shapelog.collect.target import resolve_target, start_server
from shapelog.process.workers import Worker
from shapelog.process.workers.imports import user_imports


def cpu_seconds() -> float:
    """Of this process and of every finished descendant."""
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)


def timed(work: Callable[[], object]) -> float:
    start = cpu_seconds()
    work()
    return cpu_seconds() - start


def ratio(work: Callable[[], object], baseline: Callable[[], object], rounds: int) -> float:
    work(), baseline()
    return statistics.median(timed(work) / timed(baseline) for _ in range(rounds))


def command(*words: object) -> Callable[[], object]:
    return lambda: subprocess.run(list(map(str, words)), capture_output=True, check=True)


def importing(module: str) -> Callable[[], object]:
    return command(sys.executable, "-c", f"import {module}")


class PassThrough(internals.Mode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return op(*args, **kwargs or {})


def tiny_train_step() -> Callable[[], None]:
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 4, 64, batch_first=True), 2)
    optimizer, x = torch.optim.Adam(model.parameters()), torch.randn(4, 16, 32)

    def step() -> None:
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()

    return step


def steps_under(context: contextlib.AbstractContextManager, step: Callable, count: int) -> Callable:
    def run() -> None:
        with context:
            for _ in range(count):
                step()

    return run


def recording() -> Iterator[Figure]:
    step = tiny_train_step()
    baseline = steps_under(PassThrough(), step, 5)

    def profiled() -> None:
        steps_under(trace := torch.profiler.profile(record_shapes=True), step, 5)()
        trace.key_averages(group_by_input_shape=True)

    overhead = ratio(steps_under(ShapeLog(), step, 5), baseline, 40)
    yield Figure("ShapeLog / pass-through mode", overhead, most=1.4)
    yield Figure(
        "torch.profiler and key_averages / pass-through mode", ratio(profiled, baseline, 10)
    )
    for count in (10, 100):
        tracemalloc.start()
        steps_under(log := ShapeLog(), step, count)()
        gc.collect()
        calls = sum(counts.total() for counts in log.logs.values())
        yield Figure(f"KiB held after {calls:,} calls", tracemalloc.get_traced_memory()[0] / 1024)
        tracemalloc.stop()


def commands() -> Iterator[Figure]:
    yield Figure(
        "--help / import typer", ratio(command(*SHAPELOG, "--help"), importing("typer"), 15)
    )
    show = command(*SHAPELOG, "show", "aten.mm", "--logs", "reference")
    yield Figure("show aten.mm / import pandas", ratio(show, importing("pandas"), 9))


def scaling() -> Iterator[Figure]:
    """The usual size is 2,000 signatures: a few models' worth."""

    def record(size: int) -> None:
        with ShapeLog(f"{size}.parquet", "mm"), torch.device("meta"):
            for rows in range(1, size + 1):
                torch.empty(rows, 8) @ torch.empty(8, 8)

    def quietly(*words: str) -> None:
        with mock.patch("sys.stdout"), mock.patch("sys.stderr"):
            assert run_command(list(words)) == 0

    for size in (2_000, 20_000):
        lines = (f"cnt: 1, ((T([{rows}, 8], f16), T([8, 8], f16)), {{}})\n" for rows in range(size))
        Path(f"{size}.txt").write_text("Operator: aten.mm.default\n" + "".join(lines))
    jobs = {
        "recording": record,
        "loading": lambda size: load(f"{size}.parquet", op="mm"),
        "importing": lambda size: quietly("import", f"{size}.txt"),
        "reporting": lambda size: quietly("report", "--logs", f"{size}.parquet", "--out", "r.html"),
    }
    for name, job in jobs.items():
        found = ratio(lambda job=job: job(20_000), lambda job=job: job(2_000), 3)
        yield Figure(f"{name}, ten times the size / the usual", found)


def harvest() -> Iterator[Figure]:
    runs: list[dict] = []
    flags = "--suite", "builtin", "--models", "all", "--device", "sim"
    start, baseline = time.monotonic(), timed(importing("torch"))
    seconds = timed(lambda: runs.extend(shapelog("harvest", *flags)))
    wall = time.monotonic() - start - baseline
    baseline = statistics.median(timed(importing("torch")) for _ in range(5))
    done = [run for run in runs if run["status"] == "ok"]
    yield Figure("simulated harvest, per run / import torch", seconds / len(done) / baseline)
    yield Figure(f"simulated harvest of {len(done)} runs, seconds of wall time", wall)
    yield Figure("its largest worker, GiB", max(run["peak_bytes"] for run in done) / 2**30)


def recorded_step_seconds(model: str, simulated: bool) -> float:
    """In a worker: what a harvest does, with a clock around the recorded step."""
    device = "cuda" if simulated else "cpu"
    with recording_context(Recording(device=device, simulated=simulated), set().add) as peek:
        recorder = Recorder(peek=peek)
        workload = find_suite("builtin").build(Request(model=model, mode="train"), device)
        with precision.applied(workload.roots, "bf16" if simulated else "own", device):
            workload.step()
            return timed(steps_under(recorder, workload.step, 1))


def step() -> Iterator[Figure]:
    for model in ("resnet50", "hf_Bert"):
        seconds = {}
        for device in ("sim", "cpu"):
            server, _ = start_server(resolve_target(device), [], {})
            with server, Worker(server) as worker:
                worker.call(*user_imports([]))
                seconds[device] = worker.call(
                    "scripts.bench.speed:recorded_step_seconds", model, device == "sim"
                )
        yield Figure(
            f"{model}, real fp32 CPU step / simulated step", seconds["cpu"] / seconds["sim"]
        )


def attempt_seconds(job: Job, without: str | None) -> float:
    """In a new worker: one run of a harvest, which cannot itself leave anything out."""

    def recorder(wanted, peek, fused, regions, origins, holdings) -> Recorder:
        placed = () if without == "origins" else (origins, holdings)
        return Recorder(wanted, peek, without != "patterns", regions, *placed)

    with mock.patch.object(attempt, "Recorder", recorder):
        start = cpu_seconds()
        outcome = attempt.attempt(job, "bf16", Recording(device="cuda", simulated=True))
        assert isinstance(outcome, Recorded)
    return cpu_seconds() - start


def extras() -> Iterator[Figure]:
    for suite, models in (("builtin", "resnet50,hf_Bert,hf_T5"), ("llm", "llama3_8b,qwen3_8b")):
        jobs = plan_jobs(find_suite(suite), models, None, "bf16")
        server, _ = start_server(resolve_target("sim:h100"), libraries(jobs), {})
        seconds = dict.fromkeys((None, "patterns", "origins"), 0.0)
        with server:
            for job, without in itertools.product(jobs, seconds):
                with Worker(server) as worker:
                    worker.call(*user_imports([]))
                    task = "scripts.bench.speed:attempt_seconds", job, without
                    seconds[without] += worker.call(*task)
        what = f"{len(jobs)} runs of {models} / without"
        yield Figure(f"{what} patterns", seconds[None] / seconds["patterns"], most=1.3)
        yield Figure(f"{what} modules, lines and memory", seconds[None] / seconds["origins"], 1.2)


def main() -> int:
    parts = {part.__name__: part for part in (recording, commands, scaling, harvest, step, extras)}
    names = parse_names(argparse.ArgumentParser(description=__doc__), parts).names
    torch.set_num_threads(1)
    os.environ["KINETO_LOG_LEVEL"] = "6"  # silent
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        return measure(parts, names)


if __name__ == "__main__":
    sys.exit(main())
