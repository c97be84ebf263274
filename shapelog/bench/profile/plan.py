"""Profiling one model, and setting the replay of its calls beside that."""

import contextlib
import statistics
from collections import Counter, defaultdict
from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from shapelog._util.atomic import atomic
from shapelog._util.errors import ShapeLogError
from shapelog.bench.profile.findings import Findings, ProfilePlan, Usage
from shapelog.bench.replay.impls import ATEN
from shapelog.bench.replay.plan import Replay
from shapelog.bench.replay.results import Result
from shapelog.bench.replay.settings import Settings
from shapelog.collect.harvest.models import worker_environment
from shapelog.collect.job import Job
from shapelog.collect.suites.torchbench import Torchbench
from shapelog.core.ops import count_bytes, count_flops, family_of
from shapelog.core.ops.brief import brief
from shapelog.core.run import is_simulated_process
from shapelog.process.workers import Server, Worker
from shapelog.process.workers.caches import empty_compile_caches
from shapelog.process.workers.gpus import showing_only
from shapelog.query.calls import CallStats
from shapelog.store.outputs import prepare_output

_WORKER = "shapelog.bench.profile.worker"


def profile(job: Job, plan: ProfilePlan) -> Findings:
    """Raises `WorkerFailure` if the model does."""
    if is_simulated_process():
        raise ShapeLogError("a simulated process gives no times; run `profile` outside `record`")
    if plan.trace is not None:
        prepare_output(plan.trace, _model_files(job))
    environment = worker_environment([job]) | {"PYTHONUNBUFFERED": "1"}
    if plan.device == "cpu":
        environment |= showing_only()
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(
            Server("shapelog.process.workers.imports:preload", _WORKER, environment=environment)
        )
        worker = stack.enter_context(Worker(server, environment=empty_compile_caches(server)))
        scratch = server.scratch / "trace.json"
        findings = worker.call(f"{_WORKER}:run", job, replace(plan, trace=plan.trace and scratch))
        if plan.trace is not None and scratch.exists():
            with atomic(plan.trace) as draft:
                draft.write_bytes(scratch.read_bytes())
        return findings


def _model_files(job: Job) -> Iterator[Path]:
    """The code and settings that a model is built from."""
    prefix, _, source = job.request.model.partition(":")
    if prefix == "hf":
        path = Path(source).expanduser()
        yield from (path, path / "config.json", path / "generation_config.json")
        yield from path.glob("*.py")
    if isinstance(job.suite, Torchbench):
        for pattern in ("*.py", "*.yaml"):
            yield from job.suite.checkout.rglob(pattern)


def replay_settings(plan: ProfilePlan, budget: float) -> Settings:
    """As the calls are timed in the model: by their kernels' durations, with no flush before."""
    timer = "profiler" if plan.device == "cuda" else "auto"
    return Settings(
        device=plan.device, threads=plan.threads, budget=budget, cold=False, timer=timer
    )


def replay_usages(
    usages: Sequence[Usage], model: str, settings: Settings
) -> Generator[list[Result], None, None]:
    """Those that took the most time come first. Views take none to speak of."""
    calls: dict[str, CallStats] = {}
    for usage in sorted(usages, key=lambda usage: -sum(usage.microseconds)):
        signature = replace(usage.signature, host_side=usage.signature.device != settings.device)
        costs = family_of(signature.op), count_flops(signature), count_bytes(signature)
        call = calls.setdefault(signature.id, CallStats(signature, *costs))
        call.calls_by_model += Counter({model: max(usage.calls)})
    chosen = [call for call in calls.values() if call.family != "view"]
    return Replay(chosen, [ATEN], settings).results()


def records(
    usages: Sequence[Usage], by_signature: bool, replayed_us: Mapping[str, float] | None = None
) -> list[dict[str, Any]]:
    """Figures per step, for each op or signature in each phase. The slowest come first."""
    groups = defaultdict(list)
    for usage in usages:
        name = usage.signature.id if by_signature else usage.signature.op
        groups[name, usage.phase].append(usage)
    found = []
    for group in groups.values():
        signature = group[0].signature
        times = list(map(sum, zip(*(usage.microseconds for usage in group), strict=True)))
        flops = [statistics.fmean(u.calls) * n for u in group if (n := count_flops(u.signature))]
        record = {
            "op": signature.op,
            "phase": group[0].phase,
            "calls_per_step": sum(statistics.fmean(usage.calls) for usage in group),
            **mean_and_deviation(times),
            "allocated_bytes": round(sum(statistics.fmean(u.allocated_bytes) for u in group)),
            "flops": round(sum(flops)) if flops else None,
        }
        if by_signature:
            record |= {"id": signature.id, "signature": str(signature), "shape": brief(signature)}
        if replayed_us is not None:
            record |= _prediction(group, replayed_us)
        found.append(record)
    return sorted(found, key=lambda record: -record["mean_us"])  # type: ignore[operator]


def mean_and_deviation(times: Sequence[float]) -> dict[str, Any]:
    deviation = statistics.stdev(times) if len(times) > 1 else None
    return {"mean_us": statistics.fmean(times), "std_us": deviation}


def _prediction(group: Sequence[Usage], replayed_us: Mapping[str, float]) -> dict[str, Any]:
    """Count × replay time. Beside it, the in-model time of just the calls that were replayed."""
    timed = [usage for usage in group if usage.signature.id in replayed_us]
    predicted = sum(statistics.fmean(u.calls) * replayed_us[u.signature.id] for u in timed)
    measured = sum(statistics.fmean(usage.microseconds) for usage in timed)
    return {"replay_us": predicted if timed else None, "in_model_us": measured if timed else None}
