"""Turning a whole process into a simulated one."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch

from shapelog._torch import internals
from shapelog.capture.compiled.simulated import simulated_compiler
from shapelog.capture.recorder.threads import following_threads
from shapelog.capture.simulator.graphs import simulated_graphs
from shapelog.capture.simulator.group import simulated_group
from shapelog.capture.simulator.layout import is_dense
from shapelog.capture.simulator.mode import Simulator
from shapelog.capture.simulator.rnn import steer_recurrent_layers
from shapelog.capture.triton_launches import watching_launches


@contextmanager
def simulation(caveat: Callable[[str], None]) -> Iterator[Simulator]:
    """Inside this, no kernel runs. For CUDA tensors, `runtime.load` must have been called.

    `caveat` is told of each kind of thing that had to be made up.
    """
    simulator = Simulator(caveat)
    with ExitStack() as stack:
        for name in ("numpy", "tolist"):
            reader = _settling(getattr(torch.Tensor, name), simulator)
            stack.enter_context(mock.patch.object(torch.Tensor, name, reader))
        stack.enter_context(mock.patch.object(torch.Tensor, "__repr__", _printing(simulator)))
        # It redraws until every value is in range, which would have us compute whole weights.
        stack.enter_context(mock.patch.object(torch.nn.init, "_no_grad_trunc_normal_", _normal))
        if torch.cuda.is_available():
            steer_recurrent_layers()
            torch.empty(1, device="cuda")  # starts the allocator before a script asks for another
            torch.cuda.empty_cache()
        stack.enter_context(simulated_graphs(simulator))
        stack.enter_context(watching_launches())
        stack.enter_context(simulated_compiler(simulator, caveat))
        stack.enter_context(simulated_group(caveat))
        stack.enter_context(following_threads(simulator))
        yield stack.enter_context(simulator)


@contextmanager
def _unseen() -> Iterator[None]:
    with internals.without_modes(), torch.no_grad(), torch.autocast("cpu", enabled=False):
        yield


def _normal(tensor: torch.Tensor, mean: float, std: float, *_: Any, **__: Any) -> torch.Tensor:
    with torch.no_grad():
        return tensor.normal_(mean, std)


def _printing(simulator: Simulator) -> Callable:
    """torch turns every mode off to print a tensor, so a kernel would escape."""
    real_repr = torch.Tensor.__repr__

    def simulated_repr(tensor: torch.Tensor, **options: Any) -> str:
        plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and is_dense(tensor)
        if not plain or tensor.is_meta or not internals.has_storage(tensor):
            return real_repr(tensor, **options)
        with _unseen():
            values = simulator.peek(tensor)
        if values is not None:
            return real_repr(values, **options)
        return f"tensor(<simulated {list(tensor.shape)}>, dtype={tensor.dtype})"

    return simulated_repr


def _settling(read: Callable, simulator: Simulator) -> Callable:
    """These methods read a tensor's memory without any call that a mode could see."""

    def settle_and_read(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if type(tensor) in (torch.Tensor, torch.nn.Parameter) and is_dense(tensor):
            if tensor.is_cuda and (read.__name__ == "tolist" or kwargs.get("force")):
                tensor = tensor.cpu()
            if tensor.is_cpu and internals.has_storage(tensor):
                with _unseen():
                    simulator.settle(tensor)
        return read(tensor, *args, **kwargs)

    return settle_and_read
