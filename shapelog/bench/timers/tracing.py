"""Finding each call's kernels among CUPTI's records."""

import functools
import math
from collections.abc import Callable, Sequence

from shapelog.bench.timers.base import CannotTime
from shapelog.bench.timers.device import PADDINGS, Device, KernelRecord


class KernelTracer:
    """Puts a marker kernel on each side of a call, and reads the records back from the end."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._paddings = list(PADDINGS)  # those that have not yet proved too short
        self._is_attached = False

    def detach(self) -> None:
        """So that the traces of one call do not slow the launches of the next."""
        if self._is_attached:
            self._device.detach_cupti()
            self._is_attached = False

    def calls(
        self, run: Callable[[], object], count: int, reset: Callable[[], None]
    ) -> list[list[KernelRecord]]:
        """The records of each of `count` calls. What `reset` queues before each is left out."""
        while self._paddings:
            self._is_attached = True
            records = self._device.trace(functools.partial(self._marked, run, count, reset))
            records.sort(key=lambda record: record.start)
            marks = [i for i, record in enumerate(records) if record.name == records[-1].name]
            if len(marks) > 2 * count:  # some padding is there, so all that follows it is too
                marks = marks[-2 * count :]
                pairs = zip(marks[::2], marks[1::2], strict=True)
                return [records[before + 1 : after] for before, after in pairs]
            del self._paddings[0]
        raise CannotTime("gets no kernel records from CUPTI, which is absent or not permitted")

    def _marked(self, run: Callable[[], object], count: int, reset: Callable[[], None]) -> None:
        device = self._device
        for _ in range(self._paddings[0]):
            device.mark()
        for _ in range(count):
            reset()
            device.mark()
            device.synchronize()  # so that the call's work on any stream lies between the markers
            run()
            device.synchronize()
            device.mark()


def busy_seconds(records: Sequence[KernelRecord]) -> float:
    """The time for which any of them ran. They are in order, and may overlap."""
    total, reached = 0.0, -math.inf
    for record in records:
        total += max(record.end - max(record.start, reached), 0)
        reached = max(reached, record.end)
    return total
