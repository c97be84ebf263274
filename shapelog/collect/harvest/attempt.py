"""In a worker: build one model in one precision, warm it up, and record one step."""

import dataclasses
import gc
import traceback

import torch

from shapelog._torch import internals
from shapelog._util.errors import ShapeLogError, first_line
from shapelog.capture.recorder import Recorder
from shapelog.capture.recorder.holdings import Holdings
from shapelog.capture.recorder.memory import PeakWatch
from shapelog.capture.recorder.provenance import describe_run
from shapelog.collect.context import recording_context
from shapelog.collect.harvest.compiling import compile_models
from shapelog.collect.harvest.idle import IdleParts
from shapelog.collect.job import Failure, Job, Recorded, Recording, missing_regions
from shapelog.collect.suites import Skip, precision
from shapelog.core.caveats import Caveat
from shapelog.core.ops import op_matcher, select_ops
from shapelog.core.run import without_meta

_NOTED_ONCE = {Caveat.GROUP, Caveat.INDUCTOR_OFF, Caveat.TUNING}  # on setting up


def check_names(jobs: list[Job], ops: str | None) -> None:
    if ops is not None:
        select_ops(",".join(_aten_terms(ops)) or "all", internals.registered_ops())
    for job in jobs:
        job.suite.check(job.request)


def _aten_terms(ops: str) -> list[str]:
    """Ops of other namespaces exist only once the model's own code has been imported."""
    terms = [term.strip().replace("::", ".") for term in ops.split(",")]
    return [term for term in terms if "." not in term or term.startswith("aten.")]


def attempt(job: Job, method: str, recording: Recording) -> Recorded | Failure:
    """`method` is `bf16` or `fp16` for a cast, `amp` for autocast, `fp8`, or `own` for none."""
    if method == "bf16" and (obstacle := job.suite.bf16_obstacle(job.request)):
        return Failure("NoKernel", obstacle, precision_may_help=True)
    built = False
    caveats: set[str] = set()
    try:
        with recording_context(recording, caveats.add) as peek:
            # --ops comes later, since the precision is judged from every call.
            holdings = Holdings(starts_late=True)
            recorder = Recorder(None, peek, True, recording.regions, True, holdings)
            idle = IdleParts(recorder)
            # Compiled decoding is served from a CUDA graph.
            recorder.in_graph = int(job.request.compile and job.request.mode == "decode")
            torch.manual_seed(0)
            request = dataclasses.replace(job.request, dtype="fp32" if method == "own" else method)
            workload = job.suite.build(request, recording.device)
            built = True
            with precision.applied(workload.roots, method, recording.device):
                if request.compile:
                    workload.prepare = torch.compiler.set_stance("force_eager")(workload.prepare)
                    compile_models(workload.prepare, workload.step)
                    gc.collect()
                    torch.cuda.empty_cache()  # of the eager step that found the models
                if request.compile or not workload.is_warm:
                    workload.prepare()
                    workload.step()
                workload.prepare()
                caveats &= _NOTED_ONCE
                gc.collect()  # or tensors in dead cycles would count towards the peak
                with PeakWatch(holdings).watching() as memory:
                    memory.restart()
                    with recorder:
                        workload.step()
            if recording.device == "cuda":
                torch.cuda.synchronize()  # so that a failed kernel fails this run
    except (Skip, ShapeLogError) as skip:
        return Failure("Skip", first_line(skip), skipped=True)
    except Exception as error:
        traceback.print_exc()
        if isinstance(error, torch.OutOfMemoryError):
            return Failure("OutOfMemoryError", first_line(error), smaller_batch=_half_batch(job))
        return Failure(type(error).__name__, first_line(error), precision_may_help=built)

    entries = without_meta(recorder.entries())
    if not entries:
        return Failure("NoOps", "its step called no operator")
    peaks = memory.read() if recording.device == "cuda" else None
    run = describe_run(
        entries,
        suite=job.suite.name,
        model=job.request.model,
        mode=job.request.mode,
        device=recording.device,
        execution="simulated" if recording.simulated else "real",
        dtype=job.dtype,
        batch_size=workload.batch_size,
        seq_len=workload.seq_len,
        tp=job.request.tp,
        variant=job.request.variant,
        ops=recording.ops,
        caveats=tuple(sorted(workload.caveats | caveats)),
        versions=workload.versions,
        steps=1,
        gpu_peak_bytes=peaks.allocated if peaks else None,
        gpu_reserved_bytes=peaks.reserved if peaks else None,
        memory=peaks.holdings if peaks else (),
    )
    if workload.precision:  # even where attention, which stays in bf16, does most of the work
        run = dataclasses.replace(run, precision=workload.precision)
    elif run.precision in ("bf16", "amp"):  # which of the two, we know better than the dtypes tell
        run = dataclasses.replace(run, precision="amp" if method == "amp" else "bf16")
    wanted = op_matcher(recording.ops or "all")
    kept = [entry for entry in entries if entry.signature.region or wanted(entry.signature.op)]
    notes = *workload.notes, *idle.notes(), *missing_regions(recording.regions, kept)
    return Recorded(run, kept, notes)


def _half_batch(job: Job) -> int | None:
    default = job.suite.adjustable_batch_size(job.request)
    if default is None:
        return None
    return (job.request.batch_size or default) // 2 or None
