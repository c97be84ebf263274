"""Making a call at its logged size, on memory that is never backed.

torch's own ops give only their results' layouts, and each Triton launch runs the edges of its grid.
"""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from traceback import extract_tb
from typing import Any

import torch
from torch import Tensor

from shapelog._util.errors import first_line
from shapelog.bench.correctness.memory import with_tensors
from shapelog.bench.interpreter.faults import CannotJudge, LaunchFault
from shapelog.bench.interpreter.session import Session
from shapelog.bench.replay.outcomes import Launches, Refused
from shapelog.capture.simulator.contents import make_unknown
from shapelog.capture.simulator.layout import CPU, Layout
from shapelog.capture.simulator.mode import Simulator
from shapelog.core.signature import Signature
from shapelog.rebuild.bound import Call
from shapelog.rebuild.call import rebuild

_NOT_THE_KERNELS = f"{Path(__file__).parents[2]}/", f"{Path(torch.__file__).parent}/"


def rehearse(session: Session, signature: Signature, run: Callable[[Call], Any]) -> Launches:
    """`run` makes one call. It is made once for each choice that the kernel's tuners have."""
    guesses: list[str] = []
    with ExitStack() as stack:
        if "torch._dynamo" in sys.modules:  # whose kernels would touch all of the memory
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        session.hollow = Simulator(guesses.append)
        stack.callback(setattr, session, "hollow", None)
        found: list[Launches] = []
        while not found or len(found) < session.choices:
            call = with_tensors(rebuild(signature, "cpu", floats_on_meta=True), _unbacked)
            session.begin_call(len(found))
            try:
                with session.hollow:
                    run(call)
            except (LaunchFault, Refused):
                raise
            except Exception as error:
                raised_in = extract_tb(error.__traceback__)[-1].filename
                if not guesses and not raised_in.startswith(_NOT_THE_KERNELS):
                    raise
                cause = f"{type(error).__name__}: {first_line(error, 160)}"
                raise CannotJudge(f"it cannot be simulated at its full size ({cause})") from error
            found.append(session.launches)
    return found[0]


def _unbacked(tensor: Tensor) -> Tensor:
    if not tensor.is_meta:
        return tensor
    layout = Layout(tensor.shape, tensor.stride(), tensor.dtype, int(tensor.storage_offset()), CPU)
    make_unknown(hollow := layout.allocate())
    return hollow
