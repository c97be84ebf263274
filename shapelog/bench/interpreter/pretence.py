"""Letting a kernel's Python believe that it has a GPU, as launchers often insist."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch

from shapelog.core.cards import Card


def _is_asked_by_launcher() -> bool:
    """Only a module that imports Triton is fooled. Ours and torch's must see the truth."""
    names = sys._getframe(2).f_globals
    is_users = not names.get("__name__", "").startswith(("torch.", "shapelog."))
    return is_users and ("triton" in names or "tl" in names)


def _pretend(real: Callable, answer: Callable[[], Any]) -> Callable:
    return lambda *args, **kwargs: answer() if _is_asked_by_launcher() else real(*args, **kwargs)


@contextlib.contextmanager
def pretending_gpu(card: Callable[[], Card]) -> Iterator[None]:
    """Tensors say `is_cuda`, and `torch.cuda` describes the card."""

    def properties() -> SimpleNamespace:
        return SimpleNamespace(
            **dict(zip(("major", "minor"), divmod(card().sm, 10), strict=True)),
            name=card().name,
            multi_processor_count=card().processors,
            total_memory=int(card().gib * 2**30),
            shared_memory_per_block_optin=card().shared_bytes,
            warp_size=32,
        )

    answers: dict[str, Callable[[], Any]] = {
        "get_device_properties": properties,
        "get_device_capability": lambda: divmod(card().sm, 10),
        "get_device_name": lambda: card().name,
        "current_device": lambda: 0,
        "device": contextlib.nullcontext,
        "synchronize": lambda: None,
    }
    is_cuda = property(_pretend(torch.Tensor.is_cuda.__get__, lambda: True))  # type: ignore[attr-defined]
    functions: Any = {name: _pretend(getattr(torch.cuda, name), answers[name]) for name in answers}
    with (
        mock.patch.multiple(torch.cuda, **functions),
        mock.patch.object(torch.Tensor, "is_cuda", is_cuda),
    ):
        yield
