"""In a worker: time a model's steps, then find out where the time goes."""

import contextlib
import functools
import itertools
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile, record_function

from shapelog._util.errors import ShapeLogError, first_line
from shapelog.bench.profile import compiling
from shapelog.bench.profile.events import device_microseconds, op_inside
from shapelog.bench.profile.findings import Findings, ProfilePlan, Usage
from shapelog.bench.timers.device import PADDINGS
from shapelog.capture.recorder import Recorder
from shapelog.collect.job import Job
from shapelog.collect.suites import ModelStep, Skip, precision
from shapelog.core.signature import Signature

_PADDING = "shapelog::padding"


class NoKernelRecords(Exception):
    """CUPTI is absent, or this user may not use it."""


def run(job: Job, plan: ProfilePlan) -> Findings:
    torch.set_num_threads(plan.threads)
    torch.manual_seed(0)
    try:
        job.suite.check(job.request)
        workload = job.suite.build(job.request, plan.device)
        with precision.applied(workload.roots, job.dtype, plan.device):
            return _examine(workload, plan)
    except Skip as skip:
        raise ShapeLogError(f"{job.request.model} {skip}") from skip


def _examine(workload: ModelStep, plan: ProfilePlan) -> Findings:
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
        try:
            findings.usages = _usages(step, plan)
        except NoKernelRecords:
            findings.failure = (
                "the profiler got no kernel times from CUPTI, which is absent or not permitted; "
                "`shapelog replay --timer events` works without it"
            )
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


@contextlib.contextmanager
def _padded(session: profile, padding: int) -> Iterator[None]:
    """Opens a session with kernels that CUPTI may lose in place of the model's."""
    with session:
        if padding:
            with record_function(_PADDING):
                marker = torch.zeros(1, device="cuda")
                for _ in range(padding):
                    marker.zero_()
            torch.cuda.synchronize()
        yield


def _profiled_step(
    step: Callable[..., float], labeller: _Labeller, device: str, paddings: list[int]
) -> list[Any]:
    """The host's events of one step. Paddings that prove too short are taken off the list."""
    while paddings:
        labeller.calls.clear()
        session = _profiler(device)
        step(functools.partial(_padded, session, paddings[0]), lambda: labeller)
        events = [event for event in session.events() or () if event.device_type == DeviceType.CPU]
        if device != "cuda" or any(e.name == _PADDING and device_microseconds(e) for e in events):
            return events
        del paddings[0]
    raise NoKernelRecords


def _usages(step: Callable[..., float], plan: ProfilePlan) -> list[Usage]:
    labeller = _Labeller()
    paddings = list(PADDINGS) if plan.device == "cuda" else [0]
    _profiled_step(step, labeller, plan.device, paddings)  # warms up the profiler and the recorder
    usages: dict[tuple[Signature, str], Usage] = {}
    for index in range(plan.steps):
        for event in _profiled_step(step, labeller, plan.device, paddings):
            if event.name not in labeller.calls:
                continue
            key = signature, phase = labeller.calls[event.name]
            if key not in usages:
                zeros = [0] * plan.steps
                usages[key] = Usage(signature, phase, [*zeros], [*zeros], [*zeros])
            usage, op = usages[key], op_inside(event)
            usage.calls[index] += 1
            if signature.device == "cuda":
                usage.microseconds[index] += device_microseconds(op)
                usage.allocated_bytes[index] += op.device_memory_usage
            else:
                usage.microseconds[index] += op.cpu_time_total
                usage.allocated_bytes[index] += op.cpu_memory_usage
    return list(usages.values())
