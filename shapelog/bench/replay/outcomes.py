"""What a replay finds out about one implementation of one call. Enums are stored as their text."""

import math
import re
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, NamedTuple, TypedDict

from shapelog._util.spelling import setting
from shapelog.bench.timers import Timing
from shapelog.core.cards import Card

CHECK_FAILED = "the check could not be made"  # through a fault of ours, so nothing passes by it


class Status(StrEnum):
    """How one implementation fared on one call."""

    OK = "ok"
    SKIPPED = "skipped"
    FAILED = "failed"
    WRONG = "wrong"


class Checked(StrEnum):
    """How much of a result was compared with the baseline's."""

    FULL = "full"
    PARTIAL = "partial"
    REDUCED = "reduced"  # on smaller calls of the same kind
    NONE = "none"


class Reason(StrEnum):
    """The reasons that are shapelog's own. The others are the words of torch or of a kernel."""

    DECLINED = "it returned NotImplemented"
    BASELINE_VARIES = "cannot be checked: the baseline's own result varies"
    NOT_JUDGED = "not judged"
    NO_BASELINE = "with no verdict, as the baseline was not timed"
    ONE_PASS = "with no verdict, as a kernel with its own backward pass gets one for both passes"
    SIMULATED = "a simulated process gives no times, so it can only check"
    TOO_SLOW = "Triton's interpreter would take too long"
    TOO_LARGE = "it needs more memory than this machine can spare"
    ONLY_FULL_SIZE = "it takes only the logged sizes, which are too large to check here"
    NEEDS_GPU = "a Triton kernel is timed only on a GPU"


class Refused(Exception):
    """The call cannot be made here. Its row is skipped, which is no failure."""

    launches: "Launches | None" = None  # those that the call had got to

    def measurement(self) -> "Measurement":
        return Measurement(Status.SKIPPED, str(self))


class Wrong(Refused):
    """The kernel did what no kernel may, whatever its results."""

    def measurement(self) -> "Measurement":
        return Measurement(Status.WRONG, str(self), checked=Checked.FULL)


class Failed(Refused):
    """The kernel could not be launched, for a cause that needs no traceback."""

    def measurement(self) -> "Measurement":
        return Measurement(Status.FAILED, str(self))


class Scope(NamedTuple):
    """How much one trial does."""

    card: Card | None = None  # the one that the call's log names
    is_timed: bool = True
    problem: str = ""  # the logged call's name, if an implementation goes by that
    is_reduced: bool = False  # if so, Triton compiles nothing: it would specialise another way
    only_normal: bool = False  # whether other kinds of input, and other tunings, are left out
    samples_grid: bool = False  # whether Triton's interpreter runs only some programs of a grid
    launch_seconds: float = math.inf  # that the interpreter may take


class Compiled(TypedDict):
    """One Triton launch, as it was built for the card."""

    kernel: str
    config: str
    shared_bytes: int
    registers: int
    spill_bytes: int
    tensor_cores: bool


@dataclass
class Launches:
    """What one call of an implementation had Triton do without a GPU."""

    count: int = 0
    compiled: list[Compiled] = field(default_factory=list)
    dropped: list[str] = field(default_factory=list)  # why a tuner would drop a configuration
    compile_seconds: float = 0.0
    falls_short: bool = False  # whether a grid that was sampled is too small to fill its output


@dataclass(frozen=True)
class Started:
    """What a bench says of itself once its implementations are loaded."""

    environment: dict[str, Any]
    files_read: list[str]


@dataclass(frozen=True)
class FirstCall:
    """What an implementation's first call of a signature showed."""

    seconds: float
    label: str | None = None  # how the call differs from what was asked for
    checking_seconds: float = 0.0  # that observing it added
    with_forward: bool = False  # these two are as in `Measurement`
    has_own_backward: bool = False
    launches: Launches = field(default_factory=Launches)


@dataclass(frozen=True)
class Judgement:
    """The outcome of comparing an implementation's results with the baseline's."""

    status: Status
    checked: Checked
    reason: str | None = None  # why it is not ok, or else why it is not fully checked


@dataclass
class Measurement:
    """All that a trial found out about one implementation."""

    status: Status = Status.OK
    reason: str | None = None
    checked: Checked = Checked.NONE
    check_note: str | None = None
    traceback: str | None = None
    output: str | None = None
    samples_us: list[float] = field(default_factory=list)  # sample i of each impl is from round i
    timing: Timing | None = None
    timer_fallback: str | None = None  # why a better timer was not used
    compile_seconds: float | None = None
    with_forward: bool = False  # a backward call's samples include its forward pass
    has_own_backward: bool = False  # so these samples of a forward pass may hold more or less work
    instructions_by_function: dict[str, float] = field(default_factory=dict)  # for one call
    launches: Launches = field(default_factory=Launches)


def not_judged(cause: str, traceback: str | None = None) -> Measurement:
    """For a kernel that the checks could not be finished on, through no fault of its own."""
    return Measurement(Status.SKIPPED, f"{Reason.NOT_JUDGED}, as {cause}", traceback=traceback)


def over_budget(detail: str) -> Measurement:
    """For a call that the replay has no time for."""
    return Measurement(Status.SKIPPED, f"over {setting('budget')}: {detail}")


def is_over_budget(reason: str | None) -> bool:
    """Whether `over_budget` gave this reason, in either spelling."""
    return re.match(r"over \W+budget", reason or "") is not None
