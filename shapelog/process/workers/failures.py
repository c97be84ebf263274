"""What a task can send in place of its result, and the evidence that a failure leaves."""

import enum
import sys
import traceback
from dataclasses import dataclass
from types import TracebackType
from typing import Any, Self

from shapelog._util.errors import ShapeLogError, first_line


class Ending(enum.StrEnum):
    """The ways in which a task can fail without raising."""

    CRASH = "Crash"
    EXIT = "Exit"
    TIMEOUT = "Timeout"
    STOPPED = "Stopped"


class WorkerFailure(Exception):
    """A task raised, or its worker crashed, exited or hung.

    `kind` is an `Ending`, or the name of the exception. After a crash or a hang, `traceback` is
    the Python stack at that moment. `output` is the end of what the task printed.
    """

    def __init__(self, kind: str, reason: str, traceback: str = "", output: str = "") -> None:
        super().__init__(f"{kind}: {reason}" if reason else str(kind))
        self.kind, self.reason = kind, reason or kind
        self.traceback, self.output = traceback, output


@dataclass(frozen=True)
class Progress:
    """What a task that is still running has to say."""

    value: Any


@dataclass(frozen=True)
class Raised:
    """An exception as plain text, since the client may be unable to import its class."""

    kind: str
    reason: str
    traceback: str
    notes: tuple[str, ...]
    is_bad_usage: bool

    @classmethod
    def of(cls, error: BaseException) -> Self:
        reason = f"called exit({error.code!r})" if isinstance(error, SystemExit) else error
        return cls(
            kind=type(error).__name__,
            reason=first_line(reason),
            traceback="".join(traceback.format_exception(None, error, _telling_frames(error))),
            notes=tuple(getattr(error, "__notes__", ())),
            is_bad_usage=type(error) is ShapeLogError,
        )

    def as_error(self, output: str = "") -> Exception:
        if not self.is_bad_usage:
            # The worker printed the traceback too, for those who watch its streams.
            printed = output.removesuffix(self.traceback[-len(output) :])
            return WorkerFailure(self.kind, self.reason, self.traceback, printed)
        error = ShapeLogError(self.reason)
        for note in self.notes:
            error.add_note(note)
        return error


def _telling_frames(error: BaseException) -> TracebackType | None:
    """From where the user's code was entered. If it never was, the fault may be ours: keep all."""
    frames = error.__traceback__
    while frames is not None:
        package = frames.tb_frame.f_globals.get("__name__", "").partition(".")[0]
        if package not in ("shapelog", "torch") and package not in sys.stdlib_module_names:
            return frames
        frames = frames.tb_next
    return error.__traceback__
