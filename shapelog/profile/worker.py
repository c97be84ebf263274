"""In a worker: time a model's steps, then find out where the time goes."""

import contextlib
import itertools
import time
from collections.abc import Callable
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile, record_function

from shapelog.errors import ShapeLogError, first_line
from shapelog.harvest.job import Job
from shapelog.profile import compiling
from shapelog.profile.findings import Findings, Plan, Usage
from shapelog.record import Recorder
from shapelog.signature import Signature
from shapelog.suites import Skip, Workload, precision


def run(job: Job, plan: Plan) -> Findings:
    torch.set_num_threads(plan.threads)
    torch.manual_seed(0)
    try:
        job.suite.check(job.request)
        workload = job.suite.build(job.request, plan.device)
        with precision.applied(workload.roots, job.dtype, plan.device):
            return _examine(workload, plan)
    except Skip as skip:
        raise ShapeLogError(f"{job.request.model} {skip}") from skip


def _examine(workload: Workload, plan: Plan) -> Findings:
    def step(*observers: Callable[[], Any]) -> float:
        """One step's microseconds."""
        workload.prepare()
        with contextlib.ExitStack() as stack:
            _synchronize(plan.device)
            for observer in observers:
                stack.enter_context(observer())
            start = time.perf_counter()
            workload.step()
            _synchronize(plan.device)
            return (time.perf_counter() - start) * 1e6

    findings = Findings(workload.batch_size)
    if plan.compile:
        compiling.compile_outermost_modules(step)
    try:
        findings.step_us = [step() for _ in range(plan.warmup + plan.steps)][plan.warmup :]
    except Exception as error:
        if not plan.compile:
            raise
        findings.failure = f"{type(error).__name__}: {first_line(error)}"
    if plan.compile:
        findings.graphs = compiling.compiled_graphs()
    else:
        findings.usages = _usages(step, plan)
    if plan.trace is not None and not findings.failure:
        with _profiler(plan.device, record_shapes=True) as trace:
            step()
        trace.export_chrome_trace(str(plan.trace))
    return findings


def _synchronize(device: str) -> None:
    if device == "cuda":
        torch.cuda.synchronize()


def _profiler(device: str, record_shapes: bool = False) -> profile:
    activities = [ProfilerActivity.CPU, *([ProfilerActivity.CUDA] if device == "cuda" else [])]
    return profile(activities=activities, profile_memory=True, record_shapes=record_shapes)


class _Labeller(Recorder):
    """Puts each counted call inside a profiler range of its own.

    The profiler's events nest and lack some arguments. These ranges do not nest, and have our ids.
    """

    def __init__(self) -> None:
        super().__init__()
        self.calls: dict[str, tuple[Signature, str]] = {}
        self._numbers = itertools.count()

    def __torch_dispatch__(
        self, op: Any, types: tuple, args: tuple = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        with record_function(label := f"shapelog#{next(self._numbers)}"):
            result = super().__torch_dispatch__(op, types, args, kwargs)
        if self.latest is not None:
            self.calls[label], self.latest = (self.latest.signature, self.latest.phase), None
        return result


def _usages(step: Callable[..., float], plan: Plan) -> list[Usage]:
    labeller = _Labeller()
    usages: dict[tuple[Signature, str], Usage] = {}
    for index in range(-1, plan.steps):  # the first warms up the profiler and the recorder
        trace = _profiler(plan.device)
        step(lambda trace=trace: trace, lambda: labeller)
        for event in (trace.events() or ()) if index >= 0 else ():
            if (
                event.name not in labeller.calls
                or event.device_type != torch.autograd.DeviceType.CPU
            ):
                continue
            key = signature, phase = labeller.calls[event.name]
            if key not in usages:
                usages[key] = Usage(signature, phase, *([0] * plan.steps for _ in range(3)))  # type: ignore[arg-type]
            # The op's own event, without our time in the range around it.
            op = event.cpu_children[-1] if event.cpu_children else event
            on_gpu = signature.device == "cuda"
            usages[key].calls[index] += 1
            usages[key].microseconds[index] += op.device_time_total if on_gpu else op.cpu_time_total
            usages[key].allocated_bytes[index] += (
                op.device_memory_usage if on_gpu else op.cpu_memory_usage
            )
        labeller.calls.clear()
    return list(usages.values())
