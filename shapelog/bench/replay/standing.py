"""What the trial of one signature has found so far. It outlives any worker that is lost."""

import time
from dataclasses import dataclass, field
from typing import NamedTuple

from shapelog.bench.replay.outcomes import (
    CHECK_FAILED,
    Measurement,
    Refused,
    Scope,
    Status,
    not_judged,
    over_budget,
)
from shapelog.bench.replay.roles import Roles
from shapelog.process.workers import Ending, WorkerFailure


class Turn(NamedTuple):
    """One step of a trial, and whom to blame if it fails."""

    impl: int  # the index of the one that runs
    timeout: float
    started: float
    judging: tuple[int, ...] = ()  # if any, a failure is our own, and leaves these unjudged
    is_budgeted: bool = False  # if so, a time-out means that the call is too slow, and no hang


@dataclass
class Standing:
    """Implementations go by their index in `Roles.impls`."""

    patience: float  # the seconds after which one call is taken to hang
    rows: list[int]
    reference_name: str
    need_reference: list[int]  # the user's kernels, which may not go on unchecked
    measurements: list[Measurement]
    scope: Scope
    turn: Turn | None = None
    is_finished: bool = False
    spoiled: int | None = None  # an implementation whose process must be replaced
    attempts: int = 0  # each has values of its own
    obstacles: dict[str, str] = field(default_factory=dict)  # why each timer cannot be used
    uncharged: float = 0.0  # seconds spent compiling, counting instructions or failing
    checking_seconds: float = 0.0
    first_seconds: float | None = None  # of the recorded op
    cut_off_seconds: float | None = None  # a guess, if that call was stopped

    @classmethod
    def at_start(cls, roles: Roles, patience: float, scope: Scope) -> "Standing":
        users = [index for index in roles.checked if roles.impls[index].traits.is_users]
        found = [Measurement() for _ in roles.impls]
        return cls(patience, list(roles.rows), roles.impls[0].name, users, found, scope)

    def running(self) -> list[int]:
        return [i for i, found in enumerate(self.measurements) if found.status is Status.OK]

    def timed(self) -> list[int]:
        """The baseline comes first, while it is in the running."""
        return [index for index in self.rows if index in self.running()]

    def blame(self, trouble: Refused | WorkerFailure) -> None:
        """Takes out of the running those for whom the current turn has gone wrong."""
        turn = self.turn or Turn(0, 0, time.monotonic())
        if isinstance(trouble, Refused):
            found = trouble.measurement()
        elif turn.is_budgeted and trouble.kind is Ending.TIMEOUT:
            self.cut_off_seconds = 2 * turn.timeout
            for index in self.running():
                self.measurements[index] = over_budget(f"one call took over {turn.timeout:.0f} s")
            return
        else:
            evidence = {"traceback": trouble.traceback or None, "output": trouble.output or None}
            found = Measurement(Status.FAILED, str(trouble), **evidence)  # type: ignore[arg-type]
        self.uncharged += time.monotonic() - turn.started
        if turn.judging and found.status is not Status.WRONG:
            for index in turn.judging:
                cause = f"{CHECK_FAILED}: {trouble}"
                self.measurements[index] = not_judged(cause, found.traceback)
            return
        earlier = self.measurements[turn.impl].launches
        found.launches = earlier if earlier.count else getattr(trouble, "launches", None) or earlier
        self.measurements[turn.impl] = found
        for other in set(self.running()) & set(self.need_reference) if turn.impl == 0 else ():
            cause = f"{self.reference_name} did not run: {found.reason}"
            self.measurements[other] = not_judged(
                cause, None if 0 in self.rows else found.traceback
            )


class StartAgain(Exception):
    """An implementation was lost, and with it what the others had measured."""
