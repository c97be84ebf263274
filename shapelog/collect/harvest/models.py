"""A harvest of many models, on several workers."""

import contextlib
import functools
import logging
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from shapelog._util.errors import ShapeLogError
from shapelog.collect.harvest.precisions import try_precisions
from shapelog.collect.job import CollectSettings, Failure, Job, Recorded, Recording
from shapelog.collect.outcome import real_run_kept, store_outcome
from shapelog.collect.target import Target, start_server
from shapelog.core.cards import CARDS, card_named
from shapelog.core.run import Run, source_digest
from shapelog.process.contain import Containment
from shapelog.process.workers import Server, Worker, WorkerFailure
from shapelog.process.workers.pool import share_out
from shapelog.store.replacing import with_source_suffix
from shapelog.store.status import RunStatus, earlier_status
from shapelog.store.write import prepare_logs_folder

_log = logging.getLogger(__name__)


def harvest(jobs: Sequence[Job], target: Target, settings: CollectSettings) -> Iterator[RunStatus]:
    """Yields each run's status once it is stored. Closing the iterator stops the workers."""
    _check_fp8(jobs, target)
    prepare_logs_folder(settings.folder)
    server, target = start_server(target, libraries(jobs), worker_environment(jobs))
    recording = settings.recording(target.device, target.simulated)

    with server:
        contained = settings if target.simulated else None
        check_names(server, jobs, settings.ops, contained)
        pending = []
        for job in jobs:
            if kept := _kept(_asked(job, target, settings.ops), settings):
                yield kept
            else:
                pending.append(job)
        run = functools.partial(
            _run_job, recording=recording, timeout=settings.timeout, contained=contained
        )
        for job, (outcome, details) in share_out(server, target.slots(settings.jobs), run, pending):
            asked = _asked(job, target, settings.ops)
            recorded = outcome if isinstance(outcome, Recorded) else None
            failure = outcome if isinstance(outcome, Failure) else None
            yield store_outcome(
                settings.folder, asked, recorded, failure, settings.force, **details
            )


def _check_fp8(jobs: Sequence[Job], target: Target) -> None:
    """A real card that shapelog does not know is judged by the worker that runs on it."""
    if all(job.dtype != "fp8" for job in jobs):
        return
    card = card_named(target.gpu)
    if target.device == "cpu" or (card is not None and card.peak_flops("f8") is None):
        able = ", ".join(f"sim:{name}" for name in CARDS if CARDS[name].peak_flops("f8"))
        raise ShapeLogError(
            f"--dtype fp8 needs a card with fp8 products, and the {target.gpu or 'CPU'} has none; "
            f"use --device with one of {able}"
        )


def libraries(jobs: Sequence[Job]) -> list[str]:
    suites = {job.suite.name: job.suite for job in jobs}
    return [
        library
        for name, suite in suites.items()
        for library in suite.libraries([j.request.model for j in jobs if j.suite.name == name])
    ]


def worker_environment(jobs: Sequence[Job]) -> dict[str, str]:
    """The variables that keep a harvest offline, unless a job may download."""
    environment = {"TOKENIZERS_PARALLELISM": "false"}
    if not any(job.request.download or job.request.model.startswith("hf:") for job in jobs):
        environment["HF_HUB_OFFLINE"] = "1"
    return environment


@contextlib.contextmanager
def _running(
    worker: Worker, jobs: Sequence[Job], contained: CollectSettings | None
) -> Iterator[None]:
    """Contains the worker if a model brings code of its own. It is stopped at the end.

    `contained` holds the settings of a simulated harvest, and is None for a real one.
    """
    files = network = False
    if contained is not None and any(job.request.trust_remote_code for job in jobs):
        files, network = not contained.allow_writes, not contained.allow_network
    containment = Containment(worker, files=files, network=network)
    try:
        with containment:
            yield
    finally:
        for text in containment.writes.notes():
            _log.info(f"remote code: {text}")


def check_names(
    server: Server,
    jobs: Sequence[Job],
    ops: str | None,
    contained: CollectSettings | None = None,
) -> None:
    """Names and sizes that only torch or a model library can judge, before any run starts."""
    distinct = {(j.request.model, j.request.tp, j.request.mode == "train"): j for j in jobs}
    doubtful = [
        job
        for (model, tp, _), job in distinct.items()
        if ":" in model or tp is not None or job.suite.name == "llm"
    ]
    if doubtful or ops:
        worker = Worker(server)
        with _running(worker, doubtful, contained):
            try:
                worker.call("shapelog.collect.harvest.attempt:check_names", doubtful, ops)
            except WorkerFailure as failure:
                raise ShapeLogError(f"cannot look the models up: {failure}") from failure


def _asked(job: Job, target: Target, ops: str | None) -> Run:
    request = job.request
    return Run(
        suite=job.suite.name,
        model=request.model,
        mode=request.mode,
        device=target.device,
        gpu=target.gpu,
        dtype=job.dtype,
        batch_size=request.batch_size,
        seq_len=request.seq_len,
        tp=request.tp,
        variant=request.variant,
        ops=ops,
        execution=target.execution,
        source=_source(request.model),
    )


def _source(model: str) -> str | None:
    """The same relative path can name different models."""
    folder = Path(model.removeprefix("hf:")).expanduser()
    is_local = model.startswith("hf:") and folder.exists()
    return source_digest(str(folder.resolve())) if is_local else None


def _kept(asked: Run, settings: CollectSettings) -> RunStatus | None:
    """The status to report for a run that is not to be done again."""
    earlier = earlier_status(settings.folder, with_source_suffix(asked))
    earlier = earlier or earlier_status(settings.folder, asked)
    if earlier is None or earlier.status != "ok" or earlier.source not in (None, asked.source):
        return None
    if not (settings.folder / (earlier.log_file or "")).is_file():
        return None
    if settings.resume and earlier.execution == asked.execution:
        return earlier
    if earlier.execution == "real" and asked.execution == "simulated" and not settings.force:
        return real_run_kept(asked)
    return None


def _run_job(
    job: Job,
    worker: Worker,
    recording: Recording,
    timeout: float | None,
    contained: CollectSettings | None,
) -> tuple[Recorded | Failure, dict]:
    def attempt(job: Job, method: str) -> Recorded | Failure:
        try:
            with _running(worker, [job], contained):  # a new process each time
                task = "shapelog.collect.harvest.attempt:attempt", job, method, recording
                return worker.call(*task, timeout=timeout)
        except WorkerFailure as failure:
            return Failure(failure.kind, failure.reason)

    start = time.monotonic()
    outcome, notes = try_precisions(job, attempt)
    if isinstance(outcome, Recorded):
        notes += outcome.notes
    seconds = round(time.monotonic() - start, 2)
    details = {"seconds": seconds, "notes": notes, "peak_bytes": worker.peak_bytes}
    return outcome, details | {"output": worker.output}
