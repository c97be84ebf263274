"""When each implementation of a signature is checked: before, during and after its timing."""

import contextlib
import functools
import random
import statistics
import time
from collections.abc import Iterator, Sequence

from shapelog.bench.replay.outcomes import Measurement, Status
from shapelog.bench.replay.pool import Pool
from shapelog.bench.replay.standing import Standing, StartAgain

_JUDGING_PATIENCE = 3  # a doubtful result takes several more calls, in a wider dtype
_SPACING = 3, 6  # each check during timing comes this many times as late as the one before
_WORTH_KEEPING = 1.1  # a kernel that keeps its results would be at least this much faster


class Checks:
    """The checking part of a `Trial`."""

    def __init__(self, pool: Pool, standing: Standing, checked: Sequence[int]) -> None:
        self._pool, self._standing, self.checked = pool, standing, checked
        self._turn = functools.partial(pool.turn, standing)
        self._has_expected = False  # whether the baseline has given results for the timed values
        self._next_round = 0
        self._chance = random.Random()  # not seeded, so that no kernel can know when

    def _candidates(self) -> list[int]:
        running = self._standing.running()
        return [i for i in self.checked if i in running] if 0 in running else []

    def concern(self, index: int) -> bool:
        """Whether this implementation is judged, or is the reference for one that is."""
        return bool(self._candidates()) if index == 0 else index in self._candidates()

    @contextlib.contextmanager
    def _counting(self) -> Iterator[None]:
        start = time.monotonic()
        try:
            yield
        finally:
            self._standing.checking_seconds += time.monotonic() - start

    def before_timing(self) -> None:
        """Each kind of input in turn, after the normal one of the first call."""
        with self._counting():
            while self._new_values(timed=False):
                for index in self._candidates():
                    # With its dropout off, attention is compiled again.
                    factor = 10 if self._pool.impls[index].traits.compiles else 1
                    with self._turn(index, factor * self._standing.patience) as bench:
                        bench.observe(index)
                    self._judge(index)

    def after_first_call(self, index: int) -> None:
        """Its results are judged, and then those of each other choice that its tuners have."""
        with self._counting():
            self._judge(index)
            launches = self._standing.measurements[index].launches
            has_more = launches.count > 0 and not self._standing.scope.only_normal
            while has_more and index in self._candidates():
                with self._turn(index) as bench:
                    has_more = bench.observe_next_choice(index)
                if has_more:
                    self._judge(index)

    def start_timing(self, least_rounds: int) -> None:
        self._has_expected = False
        self._next_round = self._chance.randrange(1, max(least_rounds, 2))

    def forget_expected(self) -> None:
        """The workers were replaced."""
        self._has_expected = False

    def before_round(self, done: int) -> None:
        if done != self._next_round:
            return
        self._next_round = round(max(done, 4) * self._chance.uniform(*_SPACING))
        running = self._standing.running()
        with self._counting():
            self._in_the_timer("during timing", new_values=not self._has_expected)
        if running != self._standing.running():
            raise StartAgain

    def after_timing(self) -> None:
        if not self._candidates():
            return
        with self._counting():
            if self._has_expected:
                self._in_the_timer("at the end of timing", new_values=False)
            self._in_the_timer("after timing", new_values=True)
            for index in self._candidates():
                if self._pool.impls[index].traits.is_users and self._may_be_much_faster(index):
                    with self._turn(index, 10 * self._standing.patience) as bench:
                        bench.refuse_memoising(index)

    def _may_be_much_faster(self, index: int) -> bool:
        sides = self._standing.measurements[0], self._standing.measurements[index]
        if not sides[0].samples_us:
            return True
        reference, candidate = (statistics.median(side.samples_us) for side in sides)
        return reference > _WORTH_KEEPING * candidate

    def _in_the_timer(self, when: str, new_values: bool) -> None:
        if new_values:
            self._has_expected = self._new_values(timed=True)
        for index in self._candidates():
            with self._turn(index, _JUDGING_PATIENCE * self._standing.patience) as bench:
                bench.observe_in_timer(index, new_values)
            self._judge(index, when)

    def _new_values(self, timed: bool) -> bool:
        """Whether there are new values to check on. If not, the values are fit for timing."""
        standing, path = self._standing, self._pool.scratch / "inputs.pt"
        if 0 not in standing.running():
            return False
        candidates, are_ready = self._candidates(), False
        elsewhere = {
            self._pool.impls[i].python: i
            for i in standing.running()
            if not self._pool.together(0, i)
        }
        # A reference of the user's answers for its own failures.
        judging = () if self._pool.impls[0].traits.is_users else candidates
        with self._turn(0, _JUDGING_PATIENCE * standing.patience, judging) as bench:
            if not candidates:
                bench.stop_checking()
            elif timed:
                are_ready = bench.new_timed_values()
            else:
                are_ready = bench.next_kind()
            if elsewhere:
                bench.save_inputs(path)
        if 0 not in standing.running():
            raise StartAgain
        for index in elsewhere.values():
            with self._turn(index) as bench:
                bench.load_inputs(path)
        return are_ready

    def _judge(self, index: int, when: str | None = None) -> None:
        standing, outputs = self._standing, None
        if index in standing.running() and not self._pool.together(0, index):
            outputs = self._pool.scratch / "outputs.pt"
            with self._turn(index) as bench:
                bench.save_outputs(index, outputs)
        if index not in self._candidates():
            return
        with self._turn(0, _JUDGING_PATIENCE * standing.patience, judging=[index]) as bench:
            judgement = bench.check(index, outputs)
            found = standing.measurements[index]
            if judgement.status is not Status.OK:
                reason = judgement.reason
                if when and judgement.status is Status.WRONG:
                    reason = f"{when}, {reason}"
                standing.measurements[index] = Measurement(
                    judgement.status, reason, checked=judgement.checked, launches=found.launches
                )
            elif when is None:  # a later check may be a new worker's, which has seen less
                found.checked, found.check_note = judgement.checked, judgement.reason
        if 0 not in standing.running():
            raise StartAgain
