"""The private parts of `torch.distributed` that a simulated group needs."""

import importlib
import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any
from unittest import mock

import torch


@contextmanager
def fake_groups(place: Callable[[int, int], tuple[int, int]]) -> Iterator[None]:
    """Every process group becomes a fake one, which opens no port and waits for nobody.

    `place` turns the rank and world size that a program gives, or -1, into those to use. These
    patches sit beneath `init_process_group`, which libraries import by name.
    """
    # Importing it also registers the `fake` backend.
    from torch.testing._internal.distributed.fake_pg import FakeStore

    c10d = torch.distributed.distributed_c10d
    make_group = c10d._new_process_group_helper

    def rendezvous(url: str, rank: int = -1, world_size: int = -1, **_: Any) -> Iterator[tuple]:
        yield FakeStore(), *place(rank, world_size)

    def make_fake_group(*args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(make_group).bind(*args, **kwargs).arguments
        given.update(backend="fake", backend_options=None, device_id=None)
        return make_group(**given)

    with (
        mock.patch.object(c10d, "rendezvous", rendezvous),
        mock.patch.object(c10d, "_new_process_group_helper", make_fake_group),
    ):
        yield


def partial_checkpoints() -> AbstractContextManager:
    """Lets a distributed checkpoint be saved although the other ranks' shards never come."""
    from torch.distributed.checkpoint import default_planner

    # Older versions ask whether the plan is valid, and newer ones for a list of its faults.
    asks_if_valid = inspect.signature(default_planner._validate_global_plan).return_annotation
    answer: Any = True if asks_if_valid is bool else []
    return mock.patch.object(default_planner, "_validate_global_plan", lambda *_: answer)


def finished_work(result: Any) -> Any:
    """What a collective op returns once it is done."""
    future: torch.futures.Future = torch.futures.Future()
    future.set_result(result)
    return torch._C._distributed_c10d._create_work_from_future(future).boxed()


def register_meta_kernels() -> None:
    """Those of the functional collectives."""
    if torch.distributed.is_available():
        importlib.import_module("torch.distributed._functional_collectives")


def join_fake_group(size: int) -> str:
    """Makes this process its rank 0, and gives its name. Its collectives move no data."""
    # Importing it also registers the `fake` backend.
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=size)
    return torch.distributed.distributed_c10d._get_default_group().group_name


def ranks_of(group: Any) -> list[int]:
    """Of a group as an op gets it: by its name, or as the dispatcher's own object."""
    c10d = torch.distributed.distributed_c10d
    if isinstance(group, str):
        group = c10d._resolve_process_group(group)  # type: ignore[arg-type]
    elif isinstance(group, torch.ScriptObject):
        group = torch.distributed.ProcessGroup.unbox(group)
    return list(c10d._world.pg_group_ranks.get(group) or range(group.size()))
