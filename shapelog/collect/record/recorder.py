"""In a worker: the recorder that keeps its counts in a journal."""

import contextlib
import os
import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from shapelog.capture.recorder.memory import Peaks
from shapelog.capture.recorder.mode import Recorder, Row
from shapelog.capture.recorder.provenance import versions
from shapelog.capture.recorder.summary import Peek
from shapelog.collect.record.journal import Facts, JournalWriter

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

    def __init__(
        self, facts: RunFacts, wanted: Callable[[str], bool] | None, peek: Peek | None
    ) -> None:
        super().__init__(wanted, peek, fused=True)
        self._facts = facts
        self._pairs: dict[Row, int] = {}
        os.register_at_fork(after_in_child=self._detach)  # as in a data loader's workers

    def new_counters(self) -> Any:
        writer = self._facts.writer
        return super().new_counters() if writer is None else writer.new_pair()

    def row_changed(self, row: Row) -> None:
        if (writer := self._facts.writer) is not None:
            pair = self._pairs.setdefault(row, writer.pairs - 1)
            writer.write_row(pair, row.entry())
            self._facts.update_versions()

    def call_raised(
        self, error: BaseException, row: Row, op: Any, args: tuple, kwargs: dict[str, Any]
    ) -> None:
        """Its values may be what is wrong, and the row has those of its first call."""
        if isinstance(error, Exception):
            signature = row.signature
            with contextlib.suppress(RuntimeError):  # after a GPU's assert, nothing can be read
                signature = self.describe_call(op, args, kwargs, row.phase)
            vars(error).setdefault(_FAILED_CALL, replace(row.entry(), signature=signature))

    def forget(self, counts: Mapping[Row, int]) -> None:
        """Takes these calls out of the log."""
        for row, count in counts.items():
            row.calls[0] -= count
            row.calls[1] -= count

    def finish(
        self,
        calls_per_step: Mapping[Row, float] | None,
        peaks: Peaks | None,
        error: BaseException | None = None,
    ) -> None:
        """Records nothing further. `error` is what ended the script."""
        self.count_regions()
        if (writer := self._facts.writer) is not None and calls_per_step is not None:
            for row, pair in list(self._pairs.items()):
                writer.write_row(pair, row.entry(calls_per_step))
        self._facts.update_versions()
        self._facts.update(
            calls_seen=self.calls_seen,
            gpu_peak_bytes=peaks.allocated if peaks else None,
            gpu_reserved_bytes=peaks.reserved if peaks else None,
            raised=_failed_call(error),
        )
        self._detach()

    def _detach(self) -> None:
        self._facts.writer = None
        for row in list(self.rows.values()):
            row.calls = [0, 0]


def _failed_call(error: BaseException | None) -> Any:
    while error is not None:
        if _FAILED_CALL in vars(error):
            return vars(error)[_FAILED_CALL]
        error = error.__context__
    return None
