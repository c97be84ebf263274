"""Storing how a run ended: its log, then its status."""

import logging
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from shapelog.collect.job import Failure, Recorded
from shapelog.core.run import Run, calls_and_regions
from shapelog.store.replacing import RealRunKept, has_log, store_run, with_free_name
from shapelog.store.status import RunStatus, save_status, statuses_with_logs

_log = logging.getLogger(__name__)

_FAILED_FOLDER = "_failed"  # has the statuses of reruns that left no log, where an earlier one is


def status_of(run: Run, status: str, **details: Any) -> RunStatus:
    shared = ("model", "mode", "suite", "execution", "gpu", "batch_size", "seq_len", "precision")
    return RunStatus(
        **{name: getattr(run, name) for name in shared},
        status=status,
        tp=run.tp,
        run=run.name,
        source=run.source,
        steps=run.steps,
        gpu_peak_bytes=run.gpu_peak_bytes,
        gpu_reserved_bytes=run.gpu_reserved_bytes,
        caveats=list(run.caveats),
        versions=dict(run.versions),
        finished=datetime.now(UTC).isoformat(timespec="milliseconds"),
        **(run.compilation._asdict() if run.compilation else {}),
        **details,
    )


def real_run_kept(asked: Run) -> RunStatus:
    """Never stored: the real run's own status stays."""
    return status_of(asked, "skipped", fail_type="Skip", fail_reason=str(RealRunKept()))


def store_outcome(
    folder: Path,
    asked: Run,
    recorded: Recorded | None,
    failure: Failure | None,
    force: bool,
    **details: Any,
) -> RunStatus:
    """A script that raises has both a log and a failure; a model has one or the other."""
    verdict, is_set_aside = "ok", False
    if recorded is None:
        run = asked = with_free_name(folder, asked)
        sources = [kept.source for kept in statuses_with_logs(folder, asked)]
        if asked.source in sources or has_log(folder, asked):
            folder /= _FAILED_FOLDER
            _log.info(f"kept the earlier log of {run.name}; this run's status is in {folder}")
    else:
        try:
            stored = store_run(
                folder, replace(recorded.run, source=asked.source), recorded.entries, force
            )
        except RealRunKept:
            return real_run_kept(asked)
        for text in stored.notes:
            _log.info(text)
        run, is_set_aside = stored.run, stored.is_set_aside
        asked = replace(asked, suffix=run.suffix)
        details["log_file"] = str(stored.path.relative_to(folder))
        calls, _ = calls_and_regions(recorded.entries)
        details["calls"] = sum(entry.count for entry in calls)
        details["signatures"] = len({entry.signature for entry in calls})
    if failure is not None:
        verdict = "skipped" if failure.skipped else "failed"
        details |= {"fail_type": failure.kind, "fail_reason": failure.reason}
    if verdict != "failed":
        details["output"] = ""
    status = status_of(run, verdict, **details)
    if not is_set_aside:  # or the whole run's status would go
        save_status(folder, asked, status)
    return status
