"""The boundary between planning a replay and running its kernels.

`worker/bench.py` has the local form of `Bench`. `RemoteBench` is the same one, in a worker.
"""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar

from shapelog.bench.replay.outcomes import Judgement, Refused
from shapelog.bench.timers import Obstacle, Survey, Timing
from shapelog.core.signature import Signature
from shapelog.process.workers import Worker

WORKER_MODULE = "shapelog.bench.replay.worker.entry"

Arguments = ParamSpec("Arguments")
Answer = TypeVar("Answer")


@dataclass(frozen=True)
class Started:
    """What a bench says of itself once its implementations are loaded."""

    environment: dict[str, Any]
    files_read: list[str]


@dataclass(frozen=True)
class FirstCall:
    seconds: float
    label: str | None = None  # how the call differs from what was asked for
    checking_seconds: float = 0.0  # that observing it added
    with_forward: bool = False  # these two are as in `Measurement`
    has_own_backward: bool = False


class Bench(Protocol):
    """One signature's tensors, and each implementation bound to them.

    `index` is an implementation's position. Any method may raise `Refused`.
    """

    def probe(self, dtype: str, trans_a: bool, trans_b: bool) -> float:
        """The FLOP/s of a small matmul."""

    def load(self, signature: Signature, inputs: Path | None, attempt: int) -> None:
        """Build the call. `inputs` holds another interpreter's tensors, to use in place of ours."""

    def save_inputs(self, path: Path) -> None:
        """For another interpreter, whose random numbers may differ."""

    def load_inputs(self, path: Path) -> None:
        """Put another interpreter's new values in the call's memory."""

    def first_call(self, index: int, checking: bool) -> FirstCall:
        """With `checking`, its outputs are kept."""

    def next_kind(self) -> bool:
        """Put in the next kind of values, and run the baseline. After the last, `stop_checking`."""

    def stop_checking(self) -> None:
        """Put in normal values, for timing."""

    def new_timed_values(self) -> bool:
        """Put in other normal values, and run the baseline."""

    def observe(self, index: int) -> None:
        """Call a kernel on the current values, and keep its outputs."""

    def observe_in_timer(self, index: int, values_are_new: bool) -> None:
        """The same, from inside a sample that is then thrown away."""

    def refuse_memoising(self, index: int) -> None:
        """Raises `Wrong` if a kernel is fast only on values that it has seen."""

    def save_outputs(self, index: int, path: Path) -> None:
        """For the baseline's interpreter to check."""

    def check(self, index: int, outputs: Path | None) -> Judgement:
        """Compare the kept outputs, or another interpreter's, with the baseline's."""

    def survey(self, index: int) -> Survey | None:
        """Warm the kernel up, and see how it uses the GPU. None if it runs on the CPU."""

    def start_timer(self, index: int, timer: str) -> Obstacle | None:
        """Set up a GPU timer by name."""

    def wall_seconds(self, index: int) -> float:
        """About what a warm call takes on the CPU."""

    def start_wall_clock(self, index: int, calls: int | None) -> None:
        """With this many calls in a block, or as many as suit it."""

    def sample(self, index: int) -> float:
        """Microseconds per call, over one short block of calls."""

    def sample_alone(self, index: int, seconds: float) -> list[float]:
        """Samples for about this long, when no other implementation takes turns with it."""

    def timing(self, index: int) -> Timing:
        """How the samples were taken."""

    def count_instructions(self, index: int) -> dict[str, float]:
        """Each function's own instructions in one call."""


def _remote(
    method: Callable[Concatenate[Bench, Arguments], Answer],
) -> Callable[Concatenate["RemoteBench", Arguments], Answer]:
    def call(self: "RemoteBench", /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Answer:
        task = f"{WORKER_MODULE}:call", method.__name__, args, kwargs
        answer = self.worker.call(*task, timeout=self.timeout)
        if isinstance(answer, Refused):
            raise answer
        return answer

    return call


@dataclass(frozen=True)
class RemoteBench:
    """Its methods also raise `WorkerFailure`, if a kernel raises, crashes or passes `timeout`."""

    worker: Worker
    timeout: float

    probe = _remote(Bench.probe)
    load = _remote(Bench.load)
    save_inputs = _remote(Bench.save_inputs)
    load_inputs = _remote(Bench.load_inputs)
    first_call = _remote(Bench.first_call)
    next_kind = _remote(Bench.next_kind)
    stop_checking = _remote(Bench.stop_checking)
    new_timed_values = _remote(Bench.new_timed_values)
    observe = _remote(Bench.observe)
    observe_in_timer = _remote(Bench.observe_in_timer)
    refuse_memoising = _remote(Bench.refuse_memoising)
    save_outputs = _remote(Bench.save_outputs)
    check = _remote(Bench.check)
    survey = _remote(Bench.survey)
    start_timer = _remote(Bench.start_timer)
    wall_seconds = _remote(Bench.wall_seconds)
    start_wall_clock = _remote(Bench.start_wall_clock)
    sample = _remote(Bench.sample)
    sample_alone = _remote(Bench.sample_alone)
    timing = _remote(Bench.timing)
    count_instructions = _remote(Bench.count_instructions)
