"""One rank of a process group whose other ranks do not exist."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import torch

from shapelog._torch import distributed


@contextmanager
def simulated_group(caveat: Callable[[str], None]) -> Iterator[None]:
    """The rank and size are the program's own, or else `RANK` and `WORLD_SIZE`."""
    with ExitStack() as stack:

        def place(rank: int, size: int) -> tuple[int, int]:
            if rank < 0:
                rank = int(os.environ.get("RANK") or 0)
            if size < 1:
                size = int(os.environ.get("WORLD_SIZE") or 1)
            if size > 1:
                caveat("group")
                stack.enter_context(distributed.partial_checkpoints())
            return rank, size

        if torch.distributed.is_available():
            stack.enter_context(distributed.fake_groups(place))
        yield
