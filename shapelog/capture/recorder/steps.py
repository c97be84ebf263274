"""Dividing a program's calls into steps, and finding what one step holds."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, NamedTuple

_MARGIN = 0.1  # by which logging and the like may change the number of a step's forward calls


class StepSize(NamedTuple):
    """How many calls a step made in each phase."""

    forward: int
    backward: int
    optimizer: int

    @classmethod
    def of(cls, counts: Iterable[tuple[Any, int]]) -> "StepSize":
        """From pairs of something that has a `phase`, and its number of calls."""
        calls: Counter[str] = Counter()
        for row, count in counts:
            calls[row.phase] += count
        return cls(*(calls[phase] for phase in cls._fields))


def regular_sizes(steps: Counter[StepSize], first: StepSize | None) -> set[StepSize]:
    """Of the sizes that `steps` had, those of the steps that held nothing but a step's work.

    `first` is the size of the step that also holds the set-up, if one does. A step holds an
    evaluation if it has more forward calls than is usual for steps with its backward pass.
    """
    if first is not None and steps[first] == 1 and len(steps) > 1:
        steps = steps - Counter([first])
    forward_calls = defaultdict(list)
    for size in steps.elements():
        forward_calls[size.backward].append(size.forward)
    most = {backward: _most_usual(calls) for backward, calls in forward_calls.items() if backward}
    return {size for size in steps if size.forward <= most.get(size.backward, size.forward)}


def _most_usual(calls: list[int]) -> float:
    """Where steps have no usual number of calls, as with rollouts, every number is allowed."""
    middle = statistics.median_low(calls)
    near = sum(abs(count - middle) <= _MARGIN * middle for count in calls)
    return (1 + _MARGIN) * middle if 2 * near >= len(calls) else max(calls)


class StepCounter:
    """Counts a running program's steps. A step is a whole iteration of its loop.

    It is told each time an optimizer returns. A step ends once every optimizer of the step before
    it has returned. If one returns a second time before that, the step ended at the return before.
    `tally` gives each row's calls so far.
    """

    def __init__(self, tally: Callable[[], Mapping[Any, int]]) -> None:
        self.count = 0
        self.expected: set[Hashable] = set()  # the optimizers that a step waits for
        self._tally = tally
        self._returned: set[Hashable] = set()
        self._backward_passes: dict[Hashable, int] = {}  # in which each optimizer last returned
        self._at_return: Mapping[Any, int] = {}
        self._at_end: Mapping[Any, int] = {}
        self._first: StepSize | None = None
        self._sizes: Counter[StepSize] = Counter()
        self._calls: defaultdict[StepSize, Counter[Any]] = defaultdict(Counter)

    def returned(self, optimizer: Hashable, backward_pass: int = -1) -> None:
        """`backward_pass` is the number of the pass in whose hook it ran, if it did."""
        if backward_pass != -1:
            if self._backward_passes.get(optimizer) == backward_pass:
                return
            self._backward_passes[optimizer] = backward_pass
        if optimizer in self._returned:
            self.end_step()
        self._returned.add(optimizer)
        self._at_return = self._tally()
        if self.expected and self.expected <= self._returned:
            self.end_step()

    def end_step(self) -> None:
        """Ends the step under way at its latest return, if it has had one."""
        if not self._returned:
            return
        before, self._at_end = self._at_end, self._at_return
        calls = {
            row: count
            for row, total in self._at_end.items()
            if (count := total - before.get(row, 0))
        }
        size = StepSize.of(calls.items())
        self._first = self._first if self.count else size
        self._sizes[size] += 1
        self._calls[size].update(calls)
        self.count += 1
        self.expected, self._returned = self._returned, set()
        self.step_ended(self._at_end)

    def step_ended(self, counts: Mapping[Any, int]) -> None:
        """Called with each row's calls up to the end of the step."""

    def forget(self) -> None:
        """Leaves out the steps so far. Their calls must have been taken off the tally."""
        self._at_end, self._first = {}, None
        self._sizes.clear()
        self._calls.clear()

    def calls_per_step(self) -> Counter[Any] | None:
        """Each row's mean over the regular steps. None if no step is free of the set-up."""
        if self._sizes.total() < (1 if self._first is None else 2):
            return None
        regular = regular_sizes(self._sizes, self._first)
        steps = sum(self._sizes[size] for size in regular)
        calls: Counter[Any] = Counter()
        for size in regular:
            calls.update(self._calls[size])
        return Counter({row: count / steps for row, count in calls.items()})
