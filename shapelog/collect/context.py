"""In a worker: what surrounds a model or a script while it is recorded."""

import contextlib
import functools
import os
import warnings
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch

from shapelog._torch import allocator
from shapelog._util.errors import ShapeLogError
from shapelog.capture.compiled.watch import COMPILER
from shapelog.capture.recorder.summary import Peek, readable
from shapelog.capture.simulator.session import simulation
from shapelog.collect.job import Recording
from shapelog.collect.target import ALLOCATOR_VARIABLES, with_native_backend
from shapelog.core.caveats import Caveat

_FUSING_BACKENDS = ("inductor", "cudagraphs", None)


@contextlib.contextmanager
def recording_context(recording: Recording, caveat: Callable[[str], None]) -> Iterator[Peek | None]:
    """Turns the simulator on if there is one, and Inductor off if asked. Yields a `Peek`."""
    with contextlib.ExitStack() as stack:
        simulator = stack.enter_context(simulation(caveat)) if recording.simulated else None

        def note_compiling() -> None:
            caveat(Caveat.INDUCTOR_OFF)
            if simulator is not None and not simulator.fuses_attention:
                simulator.fuses_attention = True
                warnings.filterwarnings("ignore", "flex_attention called without torch.compile")

        if recording.eager:
            eager = _eager(torch.compile, note_compiling)
            stack.enter_context(mock.patch.object(torch, "compile", eager))
        else:
            stack.enter_context(COMPILER.watching())
            COMPILER.hooks.mark_origins()
            COMPILER.hooks.on_misfit(_refuse_compiling)
        if recording.device == "cuda":
            stack.enter_context(_following_allocator_variables())
        peek = readable if simulator is None else simulator.peek
        yield peek if recording.values else None


def _refuse_compiling(misfit: str) -> None:
    raise ShapeLogError(f"cannot follow Inductor, as {misfit}; --eager records without it")


def _following_allocator_variables() -> contextlib.AbstractContextManager:
    """A script sets them before it first uses CUDA, but its worker may have read them already."""
    real_putenv, allocations = os.putenv, _allocations()

    def putenv(name: Any, value: Any) -> None:
        if os.fsdecode(name) in ALLOCATOR_VARIABLES and _allocations() == allocations:
            value = with_native_backend(os.fsdecode(value))
            allocator.configure(value)
        real_putenv(name, value)

    return mock.patch.object(os, "putenv", putenv)


def _allocations() -> int:
    return torch.cuda.memory_stats().get("allocation.all.allocated", 0)


def _eager(real_compile: Callable, note_compiling: Callable[[], None]) -> Callable:
    """Fused kernels would hide their calls. Other backends stay: `flex_attention` needs them."""

    def compile_unless_fusing(model: Any = None, **options: Any) -> Any:
        if options.get("backend") not in _FUSING_BACKENDS or options.get("disable"):
            return real_compile(model, **options)
        if model is None:
            return functools.partial(compile_unless_fusing, **options)
        if isinstance(model, torch.nn.Module):
            note_compiling()
            return model

        # Libraries compile functions on import that most programs never call.
        @functools.wraps(model)
        def run_eagerly(*args: Any, **kwargs: Any) -> Any:
            note_compiling()
            return model(*args, **kwargs)

        return run_eagerly

    return compile_unless_fusing
