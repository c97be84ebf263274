"""How a launch can end badly. Each message is a row's reason."""

from shapelog.bench.replay.outcomes import Failed, Reason, Refused, Wrong


class LaunchFault(Exception):
    """It passes through the kernel's own Python, up to the bench."""

    refusal: type[Refused] = Refused  # what the bench makes of it


class BadAccess(LaunchFault):
    """The kernel reaches outside a tensor, races with itself or fails an assertion."""

    refusal = Wrong


class CannotLaunch(LaunchFault):
    """The kernel does not compile for the card, or needs more than the card has."""

    refusal = Failed

    def __init__(self, cause: str, is_dropped_by_tuner: bool = False) -> None:
        super().__init__(cause)
        self.is_dropped_by_tuner = is_dropped_by_tuner  # which then goes on with its other choices


class CannotJudge(LaunchFault):
    """The limit is the interpreter's or the assumed card's, and no fault of the kernel."""


class TooSlow(LaunchFault):
    """Interpreting the whole grid would take too long."""

    def __init__(self) -> None:
        super().__init__(Reason.TOO_SLOW)
