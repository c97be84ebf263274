"""In a worker: the recorder that keeps its counts in a journal."""

import contextlib
import os
import sys
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from shapelog.capture.compiled.watch import COMPILER
from shapelog.capture.recorder.holdings import Holdings
from shapelog.capture.recorder.memory import Peaks
from shapelog.capture.recorder.mode import Recorder, Row
from shapelog.capture.recorder.provenance import versions
from shapelog.capture.recorder.rows import Site
from shapelog.capture.recorder.summary import Peek
from shapelog.collect.job import Recording
from shapelog.collect.record.journal import Facts, JournalWriter
from shapelog.core.ops import op_matcher
from shapelog.core.run import Place, counted

_FAILED_CALL = "_shapelog_call"  # an attribute of the exception that a call raised


class RunFacts:
    """What a journal says of the run as a whole, rewritten whenever it changes."""

    def __init__(self, writer: JournalWriter) -> None:
        self.writer: JournalWriter | None = writer  # None once nothing more is to be recorded
        self._facts = Facts()
        self._modules = 0

    def update(self, **changes: Any) -> None:
        if self.writer is not None:
            vars(self._facts).update(changes)
            self.writer.write_facts(self._facts)

    def add_caveat(self, caveat: str) -> None:
        if caveat not in self._facts.caveats:
            self.update(caveats={*self._facts.caveats, caveat})

    def update_versions(self) -> None:
        if self._modules != len(sys.modules):
            self._modules = len(sys.modules)
            self.update(versions=versions())


class JournalRecorder(Recorder):
    """Keeps its rows and counts where the parent finds them, however the script ends."""

    def __init__(self, facts: RunFacts, recording: Recording, peek: Peek | None) -> None:
        wanted, holdings = op_matcher(recording.ops or "all"), Holdings(starts_late=False)
        super().__init__(wanted, peek, True, recording.regions, True, holdings)
        self._facts = facts
        self._numbers: dict[Row, int] = {}
        os.register_at_fork(after_in_child=self._detach)  # as in a data loader's workers

    def new_counters(self, row: Row, place: Place) -> Any:
        writer = self._facts.writer
        return [0, 0] if writer is None else writer.new_site(self._numbers[row], place)

    def row_changed(self, row: Row) -> None:
        if (writer := self._facts.writer) is not None:
            writer.write_row(self._numbers.setdefault(row, len(self._numbers)), row.entry())
            self._facts.update_versions()

    def call_raised(
        self, error: BaseException, site: Site, op: Any, args: tuple, kwargs: dict[str, Any]
    ) -> None:
        """Its values may be what is wrong, and the row has those of its first call."""
        if isinstance(error, Exception):
            signature = site.signature
            with contextlib.suppress(RuntimeError):  # after a GPU's assert, nothing can be read
                signature = self.describe_call(op, args, kwargs, site.phase)
            entry = replace(site.row.entry(), signature=signature)
            vars(error).setdefault(_FAILED_CALL, counted(entry, site.place, 1))

    def forget(self, counts: Mapping[Site, int]) -> None:
        """Takes these calls out of the log."""
        for site, count in counts.items():
            site.add(-count)

    def finish(
        self,
        calls_per_step: Mapping[Site, float] | None,
        peaks: Peaks | None,
        error: BaseException | None = None,
    ) -> None:
        """Records nothing further. `error` is what ended the script."""
        self.count_regions()
        by_pair = None
        if calls_per_step is not None:  # the first pair counts the steps
            by_pair = {n: calls_per_step.get(site, 0.0) for n, site in enumerate(self.sites, 1)}
        self._facts.update_versions()
        self._facts.update(
            calls_seen=self.calls_seen,
            gpu_peak_bytes=peaks.allocated if peaks else None,
            gpu_reserved_bytes=peaks.reserved if peaks else None,
            memory=peaks.holdings if peaks else (),
            compilation=COMPILER.compilation(),
            calls_per_step=by_pair,
            raised=_failed_call(error),
        )
        self._detach()

    def _detach(self) -> None:
        self._facts.writer = None
        for site in list(self.sites):
            site.calls = [0, 0]


def _failed_call(error: BaseException | None) -> Any:
    while error is not None:
        if _FAILED_CALL in vars(error):
            return vars(error)[_FAILED_CALL]
        error = error.__context__
    return None
