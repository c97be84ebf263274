"""The most GPU memory that a program has held, whatever it does to torch's statistics."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple, Self

import torch

from shapelog._torch import allocator
from shapelog.capture.compiled.watch import COMPILER
from shapelog.capture.recorder.holdings import Holdings
from shapelog.core.run import Holding


class Peaks(NamedTuple):
    """In bytes, on the device that held most. Neither includes the CUDA context."""

    allocated: int
    reserved: int
    holdings: tuple[Holding, ...] = ()


class PeakWatch:
    """Keeps the allocator's peaks since `restart`, across the program's own resets."""

    def __init__(self, holdings: Holdings | None = None) -> None:
        self._holdings = holdings
        self._earlier = Peaks(0, 0)

    @contextmanager
    def watching(self) -> Iterator[Self]:
        COMPILER.while_compiling.append(self._looking_away)
        try:
            with allocator.before_peak_resets(self._keep):
                yield self
        finally:
            COMPILER.while_compiling.remove(self._looking_away)

    @contextmanager
    def _looking_away(self) -> Iterator[None]:
        """The memory in which the compiler times its choices is not the program's."""
        before = self._allocators() or self._earlier
        try:
            yield
        finally:
            _reset_peaks()
            self._earlier = before

    def read(self) -> Peaks | None:
        """None if the program has not used CUDA."""
        peaks = self._allocators()
        return peaks and peaks._replace(holdings=self._holdings.at_peak() if self._holdings else ())

    def _allocators(self) -> Peaks | None:
        if not torch.cuda.is_initialized():
            return None
        peaks = [self._earlier, *map(_peaks_on, range(torch.cuda.device_count()))]
        return Peaks(*map(max, zip(*peaks, strict=True)))

    def restart(self) -> None:
        _reset_peaks()
        if self._holdings is not None:
            self._holdings.restart()
        self._earlier = Peaks(0, 0)

    def _keep(self) -> None:
        self._earlier = self._allocators() or self._earlier


def _reset_peaks() -> None:
    for device in range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0):
        torch.cuda.reset_peak_memory_stats(device)


def _peaks_on(device: int) -> Peaks:
    statistics = torch.cuda.memory_stats_as_nested_dict(device)
    return Peaks(*(statistics[f"{kind}_bytes"]["all"]["peak"] for kind in Peaks._fields[:2]))
