"""Starting a script in a worker, and storing what it recorded."""

import functools
import logging
import os
import signal
import time
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from shapelog._util.errors import ShapeLogError
from shapelog.collect.harvest.models import check_names
from shapelog.collect.job import CollectSettings, Failure, Recorded, Recording, missing_regions
from shapelog.collect.outcome import store_outcome
from shapelog.collect.record.command import Script
from shapelog.collect.record.ending import ScriptEnding, judge_ending
from shapelog.collect.record.journal import Facts, read_journal
from shapelog.collect.record.signals import SignalRelay
from shapelog.collect.target import Target, start_server
from shapelog.core.caveats import Caveat
from shapelog.core.run import Run, judge_precision, main_device
from shapelog.core.signature import Signature
from shapelog.process.contain import Containment
from shapelog.process.workers import Worker, WorkerFailure, failures
from shapelog.process.workers.scratch import scratch_folder
from shapelog.store.status import RunStatus
from shapelog.store.write import prepare_logs_folder

_log = logging.getLogger(__name__)

_WORKER = "shapelog.collect.record.worker"
_GPUS_PER_NODE = 8


@dataclass(frozen=True)
class ScriptResult:
    """How a recording went."""

    status: RunStatus
    failed_call: Signature | None
    stopped_by: signal.Signals | None


def record_script(
    script: Script, name: str | None, target: Target, settings: CollectSettings
) -> ScriptResult:
    """Runs a script under the recorder, and stores its log however it ends."""
    prepare_logs_folder(settings.folder)
    if target.simulated and not script.world_size and os.environ.get("WORLD_SIZE", "").isdecimal():
        script = replace(script, world_size=int(os.environ["WORLD_SIZE"]))
        rank = os.environ.get("RANK") or "0"
    else:
        rank = "0" if script.world_size else os.environ.get("RANK") or "0"
    if script.rank is not None:
        if script.rank >= (script.world_size or 1):
            raise ShapeLogError(f"--rank {script.rank} needs a --world-size above it; give one")
        rank = str(script.rank)
    target = replace(target, gpus=min(script.world_size or 1, _GPUS_PER_NODE))
    server, target = start_server(target, [], _environment(script, rank))
    recording = settings.recording(target.device, target.simulated)
    start = time.monotonic()
    with ExitStack() as stack:
        stack.enter_context(server)
        check_names(server, [], settings.ops)
        journal_folder = stack.enter_context(scratch_folder())
        worker = stack.enter_context(Worker(server, folder=Path.cwd(), attached=True))
        relay = stack.enter_context(SignalRelay(worker))
        makes_numbers_up = target.simulated or script.world_size is not None
        containment = Containment(
            worker,
            script.places(),
            files=makes_numbers_up and not settings.allow_writes,
            network=makes_numbers_up and not settings.allow_network,
            prepare=functools.partial(_open_journal, worker, journal_folder),
        )
        with containment:
            failure, crashed = _run(worker, script, recording, settings.timeout, relay)
        journal = read_journal(journal_folder)
        ending = judge_ending(journal, script.window, failure, crashed)
        ending.notes.extend(missing_regions(settings.regions, ending.entries))
        asked = Run(
            suite="user",
            model=name or script.stem,
            device=target.device,
            gpu=target.gpu,
            variant="eager" if settings.eager else None,
            suffix=None if rank == "0" else f"rank{rank}",
            ops=settings.ops,
            execution=target.execution,
            source=script.source,
        )
        status = store_outcome(
            settings.folder,
            asked,
            _recorded(asked, ending, journal.facts),
            ending.failure,
            settings.force,
            seconds=round(time.monotonic() - start, 2),
            peak_bytes=worker.peak_bytes,
            notes=ending.notes,
        )
    for text in (*ending.notes, *containment.writes.notes()):
        _log.info(text)
    failed_call = ending.failed_call.signature if ending.failed_call else None
    return ScriptResult(status, failed_call, relay.received)


def _open_journal(worker: Worker, folder: Path) -> None:
    if (obstacle := worker.call(f"{__name__}:_try_journal", folder)) is not None:
        raise ShapeLogError(
            f"cannot keep the counts in {folder.parent}: {obstacle}; make room there, raise "
            "`ulimit -f`, or name another folder in TMPDIR"
        )


def _try_journal(folder: Path) -> str | None:
    """In the worker, which would print the traceback of anything that it raised."""
    from shapelog.collect.record.worker import open_journal

    try:
        open_journal(folder)
    except OSError as error:
        return error.strerror
    return None


def _environment(script: Script, rank: str) -> dict[str, str]:
    """For a simulated group, what `torchrun` would set."""
    environment = {"PYTHONUNBUFFERED": "1"}
    if script.world_size is not None:
        environment |= {
            "RANK": rank,
            "WORLD_SIZE": str(script.world_size),
            "LOCAL_RANK": "0",
            "LOCAL_WORLD_SIZE": str(min(script.world_size, _GPUS_PER_NODE)),
            "MASTER_ADDR": os.environ.get("MASTER_ADDR", "localhost"),
            "MASTER_PORT": os.environ.get("MASTER_PORT", "29500"),
        }
    return environment


def _run(
    worker: Worker, script: Script, recording: Recording, timeout: float | None, relay: SignalRelay
) -> tuple[Failure | None, bool]:
    """Why the script ended early if it did, and whether it crashed."""
    failure, crashed = None, False
    if relay.received is None:
        try:
            failure = worker.call(f"{_WORKER}:run_script", script, recording, timeout=timeout)
        except WorkerFailure as lost:
            failure, crashed = Failure(lost.kind, lost.reason), lost.kind != failures.Ending.TIMEOUT
    if relay.received == signal.SIGINT:
        return Failure("KeyboardInterrupt", "stopped by Ctrl-C"), False
    if relay.received is not None:
        return Failure("Terminated", f"stopped by {relay.received.name}"), False
    return failure, crashed


def _recorded(asked: Run, ending: ScriptEnding, facts: Facts) -> Recorded | None:
    if not ending.entries and ending.failure is not None:
        return None
    device = main_device(ending.entries)
    run = replace(
        asked,
        device=device,
        gpu=asked.gpu if device == "cuda" else None,
        precision=judge_precision(ending.entries),
        caveats=tuple(sorted(facts.caveats | ({Caveat.PARTIAL} if ending.is_partial else set()))),
        versions=facts.versions,
        steps=ending.steps,
        gpu_peak_bytes=facts.gpu_peak_bytes if device == "cuda" else None,
        gpu_reserved_bytes=facts.gpu_reserved_bytes if device == "cuda" else None,
        memory=facts.memory,
        compilation=facts.compilation,
    )
    return Recorded(run, ending.entries)
