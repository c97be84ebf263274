"""The implementations of one signature, and which of them are still in the running."""

import contextlib
import time
from collections.abc import Iterator, Sequence

from shapelog.bench.replay.bench import Bench
from shapelog.bench.replay.outcomes import Measurement, Refused, Status, not_judged
from shapelog.bench.replay.pool import Pool
from shapelog.bench.replay.roles import Roles
from shapelog.process.workers import WorkerFailure


class StartAgain(Exception):
    """A worker or an implementation was lost, and with it what the others had measured."""


class Lineup:
    def __init__(self, pool: Pool, roles: Roles, patience: float) -> None:
        """`patience` is the seconds after which one call is taken to hang."""
        self.pool, self.roles, self.patience = pool, roles, patience
        self.measurements = [Measurement() for _ in pool.impls]
        self.uncharged = 0.0  # seconds spent compiling, counting instructions or failing

    def running(self) -> list[int]:
        return [i for i, found in enumerate(self.measurements) if found.status is Status.OK]

    def timed(self) -> list[int]:
        """The baseline comes first, while it is in the running."""
        return [index for index in self.roles.rows if index in self.running()]

    def drop(self, index: int, found: Measurement) -> None:
        """No kernel of the user's goes on without the reference."""
        self.measurements[index] = found
        if index > 0:
            return
        cause = f"{self.pool.impls[0].name} did not run: {found.reason}"
        for other in self.running():
            if other in self.roles.checked and self.pool.impls[other].traits.is_users:
                traceback = None if 0 in self.roles.rows else found.traceback
                self.measurements[other] = not_judged(cause, traceback)

    @contextlib.contextmanager
    def bench(
        self, index: int, timeout: float | None = None, judging: Sequence[int] = ()
    ) -> Iterator[Bench]:
        """A refusal drops the implementation and the rest of the block. A failure starts again.

        If the block is `judging` some, the trouble is our own, and leaves those unjudged.
        """
        start = time.monotonic()
        try:
            with self.pool.using(index, timeout or self.patience) as bench:
                yield bench
        except (Refused, WorkerFailure) as trouble:
            found = _measurement(trouble)
            if not judging or found.status is Status.WRONG:
                self.drop(index, found)
            else:
                for each in judging:
                    cause = f"the check could not be made: {trouble}"
                    self.measurements[each] = not_judged(cause, found.traceback)
            if judging or isinstance(trouble, WorkerFailure):
                self.uncharged += time.monotonic() - start
                raise StartAgain from trouble


def _measurement(trouble: Refused | WorkerFailure) -> Measurement:
    if isinstance(trouble, Refused):
        return trouble.measurement()
    traceback, output = trouble.traceback or None, trouble.output or None
    return Measurement(Status.FAILED, str(trouble), traceback=traceback, output=output)
