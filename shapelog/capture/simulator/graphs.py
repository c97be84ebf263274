"""CUDA graphs on the simulator: a capture changes no value, and each replay does its work again."""

import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from threading import get_ident
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from shapelog._torch import internals
from shapelog._util.trees import leaves, map_leaves
from shapelog.capture.simulator import special
from shapelog.capture.simulator.contents import Contents, contents_of, set_contents, source_of
from shapelog.capture.simulator.layout import Layout, is_dense
from shapelog.capture.simulator.mode import Simulator


@dataclass(frozen=True)
class _Address:
    """Where a captured tensor was. As on a GPU, a replay finds whatever is there by then."""

    layout: Layout
    nbytes: int
    contents: Contents

    def tensor(self) -> Tensor:
        memory = torch.empty(self.nbytes, dtype=torch.uint8, device=self.layout.device)
        set_contents(memory, self.contents)
        return self.layout.over(memory.untyped_storage())


def _address(tensor: Tensor) -> "_Address | Tensor":
    if not tensor.is_cuda or not is_dense(tensor):
        return tensor
    return _Address(Layout.of(tensor), tensor.untyped_storage().nbytes(), contents_of(tensor))


class _Capture(internals.Mode):
    def __init__(self) -> None:
        super().__init__()
        self._calls: list[tuple[Any, Any, Any]] = []
        self._before: dict[int, tuple[Contents, Any]] = {}

    def __torch_dispatch__(
        self, op: Any, types: tuple, args: tuple = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        is_overload = isinstance(op, internals.OpOverload)
        if internals.in_fake_mode() or (is_overload and special.launches_no_kernel(op)):
            return op(*args, **kwargs)
        if is_overload and any(map(internals.handles_dispatch, types)):
            return NotImplemented
        inputs = map_leaves(Tensor, _address, (args, kwargs))
        for address in leaves(_Address, inputs):
            contents = address.contents
            self._before.setdefault(id(contents), (contents, contents.source))
        result = op(*args, **kwargs)
        outputs = [_address(tensor) for tensor in leaves(Tensor, result)]
        if leaves(_Address, (inputs, outputs)):  # the host's own work is not captured
            self._calls.append((op, inputs, outputs))
        return result

    def undo(self) -> None:
        for contents, source in self._before.values():
            contents.source = source
        self._before.clear()

    def replay(self) -> None:
        for op, inputs, outputs in self._calls:
            args, kwargs = map_leaves(_Address, _Address.tensor, inputs)
            for address, tensor in zip(outputs, leaves(Tensor, op(*args, **kwargs)), strict=True):
                if isinstance(address, _Address):
                    address.contents.source = source_of(tensor)


@contextmanager
def simulated_graphs(simulator: Simulator) -> Iterator[None]:
    captures: weakref.WeakKeyDictionary[Any, _Capture] = weakref.WeakKeyDictionary()
    capturing: set[int] = set()  # threads

    def capture_begin(graph: Any, *_: Any, **__: Any) -> None:
        captures[graph] = _Capture()
        capturing.add(get_ident())
        internals.push_mode(captures[graph])

    def capture_end(graph: Any) -> None:
        internals.pop_mode()
        capturing.remove(get_ident())
        captures[graph].undo()

    def replay(graph: Any) -> None:
        if graph not in captures:
            raise RuntimeError("CUDAGraph.replay needs a capture before it")
        no_autocast = torch.autocast("cuda", enabled=False)
        with internals.without_modes(), torch.no_grad(), no_autocast, simulator:
            captures[graph].replay()

    def is_capturing() -> bool:
        # Autograd's own thread works on the stream of the forward pass.
        in_backward = internals.graph_task_id() != -1
        return get_ident() in capturing or (bool(capturing) and in_backward)

    methods: dict[str, Any] = {
        "capture_begin": capture_begin,
        "capture_end": capture_end,
        "replay": replay,
        "instantiate": lambda graph: None,
        "pool": lambda graph: torch.cuda.graph_pool_handle(),
    }
    with ExitStack() as stack:
        stack.enter_context(mock.patch.multiple(torch.cuda.CUDAGraph, **methods))
        stack.enter_context(internals.answering_is_capturing(is_capturing))
        yield


internals.hide_from_compiler(_Capture.__torch_dispatch__)
