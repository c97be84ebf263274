"""A whole replay: what it will run, and the results that come of that."""

import functools
import shutil
from collections.abc import Generator, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from shapelog._util.errors import ShapeLogError, unknown
from shapelog._util.spelling import setting
from shapelog.bench.replay.cost_model import CostModel
from shapelog.bench.replay.impls import Impl, parse_impl
from shapelog.bench.replay.pool import Pool, open_pool
from shapelog.bench.replay.results import Result, add_peak_share, results_of
from shapelog.bench.replay.roles import Roles, assign_roles
from shapelog.bench.replay.schedule import Schedule
from shapelog.bench.replay.settings import Settings
from shapelog.core.signature import tensors_in
from shapelog.process.workers.gpus import real_device
from shapelog.process.workers.imports import source_files
from shapelog.query.calls import CallStats
from shapelog.rebuild.retarget import float_dtype, retarget

_VALGRIND = ("valgrind", "callgrind_control", "callgrind_annotate")


class Replay:
    """The plan of a replay, which `results` carries out. `impls` are those that have rows."""

    def __init__(
        self,
        calls: Sequence[CallStats],
        impls: Sequence[Impl],
        settings: Settings,
        reference: Impl | None = None,
    ) -> None:
        """`reference` stands in for `settings.check_against`, where that cannot name it."""
        settings = replace(settings, device=real_device(settings.device))
        if reference is None and settings.check_against is not None:
            reference = parse_impl(settings.check_against)
        self._roles = roles = assign_roles(impls, reference, settings.check_only)
        self.impls = impls = [roles.impls[index] for index in roles.rows]
        self.calls, self.settings, self.reference = calls, settings, roles.impls[0]
        _refuse_conflicts(roles, settings)
        _check_names(settings.overwrites, calls)
        dtype = settings.dtype and float_dtype(settings.dtype)
        self.signatures = [
            replace(retarget(call.signature, None, dtype), in_training=call.in_training)
            for call in calls
        ]
        self.comparisons = max(len(calls) * (len(impls) - 1), 1)
        self.environment: dict[str, Any] = {}
        self.seconds_needed = 0.0  # an estimate, for every signature to be timed
        self.checking_seconds = 0.0
        # It grows as the workers start, by all that these files import and include.
        self.files_read: list[Path] = [file for impl in roles.impls for file in impl.files]
        self.files_read += [file for name in settings.imports for file in source_files(name)]

    def results(self) -> Generator[list[Result], None, None]:
        """For each signature, a result per implementation. Closing this stops the workers."""
        if not self.calls:
            return
        with open_pool(self._roles.impls, self.settings) as pool:
            self.environment = self._environment(pool)
            for started in pool.started.values():
                self.files_read += map(Path, started.files_read)
            model = CostModel(self.settings.device, functools.cache(pool.probe))
            for place, found in Schedule(pool, model, self._roles, self).measurements():
                call, signature = self.calls[place], self.signatures[place]
                rows = [found[index] for index in self._roles.rows]
                results = results_of(
                    call, signature, self.impls, rows, self.comparisons, self.settings
                )
                for result in results:
                    add_peak_share(result, signature, self.environment)
                yield results

    def in_order(self, results: Iterable[Result]) -> list[Result]:
        """That of the calls, which need not be the order in which they were replayed."""
        places = {(c.signature.id, c.signature.mask): place for place, c in enumerate(self.calls)}
        return sorted(results, key=lambda result: places[result.key])

    def _environment(self, pool: Pool) -> dict[str, Any]:
        """That of the baseline's worker, and where another interpreter's differs, that too."""
        base = pool.started[self.impls[0].python].environment
        differing = {
            f"{name} of {impl.name}": value
            for impl in self.impls
            for name, value in pool.started[impl.python].environment.items()
            if value != base[name]
        }
        return {**base, **differing}


def _refuse_conflicts(roles: Roles, settings: Settings) -> None:
    def refuse(name: str, cause: str) -> None:
        if getattr(settings, name) != getattr(Settings, name):
            raise ShapeLogError(f"{setting(name)} {cause}")

    for name in ("fail_slower", "instructions", "timer") if settings.check_only else ():
        refuse(name, f"needs times, and {setting('check_only', True)} takes none; leave one out")
    for name in ("fail_slower", "min_coverage") if len(roles.rows) == 1 else ():
        refuse(name, f"needs two implementations; name both with {setting('impls')}")
    if any(impl.python for impl in roles.impls):
        refuse("in_process", "cannot run python:PATH, which needs a process; leave it out")
    if settings.device != "cuda":
        refuse("timer", "is for a GPU; on a CPU, leave it out")
    if settings.device != "cpu":
        refuse("instructions", f"counts a CPU's instructions; add {setting('device', 'cpu')}")
    if not all(map(shutil.which, _VALGRIND)):
        refuse("instructions", "needs valgrind; install it, as by `apt install valgrind`")


def _check_names(overwrites: Sequence[str], calls: Sequence[CallStats]) -> None:
    if overwrites and calls:
        inputs = (each for call in calls for each in call.signature.inputs)
        known = dict.fromkeys([*(name for name, value in inputs if any(tensors_in(value))), "grad"])
        for name in overwrites:
            if name not in known:
                raise unknown("input", name, known, f"in {setting('overwrites')}")
