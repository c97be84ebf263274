"""A Triton driver with no GPU behind it, under which kernels compile for a card of our choice."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

from shapelog.core.cards import Card


class _Driver:
    def __init__(self, card: Card) -> None:
        self.card, self.utils = card, self

    def get_current_target(self) -> Any:
        from triton.backends.compiler import GPUTarget

        return GPUTarget("cuda", self.card.sm, 32)

    def get_current_device(self) -> int:
        return self.card.sm  # by which Triton keeps its compiled kernels apart

    def get_current_stream(self, device: int | None = None) -> int:
        return 0

    def get_device_properties(self, device: int) -> dict[str, int]:
        sizes = {"max_shared_mem": self.card.shared_bytes, "max_num_regs": 65536, "warpSize": 32}
        return sizes | {"multiprocessor_count": self.card.processors}

    def get_active_torch_device(self) -> Any:
        import torch

        return torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


@contextmanager
def driver_for(card: Card) -> Iterator[None]:
    """Inside it, Triton takes this card to be the current GPU."""
    from triton.runtime.driver import driver

    with mock.patch.object(driver, "_active", _Driver(card)):
        yield
