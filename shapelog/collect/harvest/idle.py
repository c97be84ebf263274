"""The parts of a model that have weights and never ran."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from shapelog._torch import internals
from shapelog._torch.tensors import weights_of
from shapelog._util.trees import leaves
from shapelog.capture.recorder import Recorder
from shapelog.core.run import folded

_MOST_NAMED = 6


class IdleParts:
    """A part has run if a forward call came from it, or read one of its weights."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._read: set[int | None] = set()
        recorder.on_new_forward_site = self._note

    def _note(self, inputs: Any) -> None:
        self._read.update(map(_address, leaves(Tensor, inputs)))

    def notes(self) -> list[str]:
        places = self._recorder.places
        callers = {site.place.module for site in self._recorder.sites if site.phase == "forward"}

        def has_run(module: nn.Module) -> bool:
            weights = map(_address, weights_of(module, recurse=False))
            return places.known_path(module) in callers or not self._read.isdisjoint(weights)

        def idle(module: nn.Module) -> Iterator[nn.Module]:
            if any(map(has_run, module.modules())):
                for child in module.children():
                    yield from idle(child)
            elif any(True for _ in weights_of(module)):
                yield module

        paths = (places.known_path(part) for model in places.models() for part in idle(model))
        names = list(dict.fromkeys(folded(path).partition(".")[2] for path in paths if path))
        if len(names) > _MOST_NAMED:
            names[_MOST_NAMED:] = [f"and {len(names) - _MOST_NAMED} more"]
        return [f"these parts have weights, but never ran: {', '.join(names)}"] if names else []


def _address(tensor: Tensor) -> int | None:
    is_plain = tensor.layout is torch.strided and not internals.handles_dispatch(type(tensor))
    return (
        tensor.untyped_storage().data_ptr() if is_plain and internals.has_storage(tensor) else None
    )
