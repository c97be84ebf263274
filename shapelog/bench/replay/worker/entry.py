"""The tasks that a replay gives its worker."""

import contextlib
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from shapelog._util.importing import after_import
from shapelog.bench.replay.impls import Impl
from shapelog.bench.replay.outcomes import Refused, Started
from shapelog.bench.replay.pool import Pool
from shapelog.bench.replay.roles import Roles
from shapelog.bench.replay.settings import Settings
from shapelog.bench.replay.standing import Standing
from shapelog.bench.replay.trial import Trial
from shapelog.bench.replay.worker.bench import Bench
from shapelog.core.signature import Signature
from shapelog.process.workers.serve import report
from shapelog.rebuild.inputs import rules_for

_bench: Bench
_lifetime = contextlib.ExitStack()

# This compiles the rules' op patterns before the server forks, and not again in each new worker.
rules_for("aten.mm.default")


class _OwnPool(Pool):
    """This worker's bench. The parent hears of each turn, so it knows whom a crash is due to."""

    scratch = Path()  # which only passes tensors between interpreters

    def _start(self, stack: contextlib.ExitStack) -> None:
        pass

    def using(self, index: int, timeout: float) -> AbstractContextManager[Bench]:
        return contextlib.nullcontext(_bench)

    def announce(self, standing: Standing) -> None:
        report(standing)


def _report_tuning(autotuner: Any) -> None:
    """A cold tuner compiles for minutes, which is no hang as long as it gets through its list."""
    try_config = autotuner.Autotuner._bench

    def reporting(*args: Any, **kwargs: Any) -> Any:
        report()
        return try_config(*args, **kwargs)

    autotuner.Autotuner._bench = reporting


def start(impls: Sequence[Impl], settings: Settings, python: str | None) -> Started:
    """Loads the implementations, once for each worker."""
    global _bench
    _lifetime.enter_context(after_import("triton.runtime.autotuner", _report_tuning))
    _bench = Bench(impls, settings)
    return _bench.start(python)


def attempt(
    standing: Standing,
    signature: Signature,
    comparisons: int,
    checked: Sequence[int],
    *seconds: float,
) -> Standing:
    """Checks and times one signature, from where `standing` has got to."""
    roles = Roles(_bench.impls, standing.rows, checked)
    trial = Trial(_OwnPool(_bench.impls, _bench.settings), signature, comparisons, 0, roles)
    vars(trial.standing).update(vars(standing))
    trial.attempt(*seconds)
    return trial.standing


def call(method: str, args: tuple) -> Any:
    """One method of the bench, for a trial that spans several interpreters."""
    try:
        return getattr(_bench, method)(*args)
    except Refused as refusal:
        return refusal  # raising it would end the worker
