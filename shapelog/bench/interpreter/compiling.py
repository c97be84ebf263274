"""Building a launch for a card, and reading what the build needs of it."""

import contextlib
import functools
import re
import subprocess
import tempfile
from collections.abc import Callable
from typing import Any

from triton import knobs

from shapelog._util.errors import first_line
from shapelog.bench.interpreter.faults import CannotLaunch
from shapelog.bench.replay.outcomes import Compiled
from shapelog.capture.triton_launches import LAUNCH_OPTIONS
from shapelog.capture.triton_launches.driver import driver_for
from shapelog.core.cards import Card, short_name

_TENSOR_CORES = re.compile(r"\b(wgmma\.mma_async|tcgen05\.mma|mma\.sync)")
_TENSOR_MEMORY_COLUMNS = 512
_DROPPED_BY_TUNER = ("CompileTimeAssertionFailure", "PTXASError")
_MOST_THREADS = 1024
_MOST_PROGRAMS = (2**31 - 1, 65535, 65535)


def build(kernel: Any, warm_up: Callable[[], Any], config: str, card: Card) -> Compiled:
    """`warm_up` is Triton's own launch without its last step, so it specialises as that would."""
    name = kernel.fn.__name__
    try:
        with driver_for(card), contextlib.redirect_stdout(None):  # a failing ptxas has it print
            built = warm_up()
    except Exception as error:  # the front end, the passes and ptxas each have their own kinds
        cause = f"{name} does not compile for the {short_name(card)}: {_cause(kernel, error)}"
        raise CannotLaunch(cause, type(error).__name__ in _DROPPED_BY_TUNER) from error
    facts = built.metadata
    needs = {
        "bytes of shared memory": (facts.shared, card.shared_bytes),
        "columns of tensor memory": (getattr(facts, "tmem_size", 0) or 0, _TENSOR_MEMORY_COLUMNS),
        "threads": (32 * facts.num_warps, _MOST_THREADS),
    }
    for what, (needed, most) in needs.items():
        if needed > most:
            cause = f"{name} needs {needed:,} {what}, and the {short_name(card)} has {most:,}"
            raise CannotLaunch(cause, is_dropped_by_tuner=True)
    registers, spill_bytes = _usage(built.asm["cubin"])
    uses_tensor_cores = bool(_TENSOR_CORES.search(built.asm["ptx"]))
    return Compiled(
        kernel=name,
        config=config,
        shared_bytes=facts.shared,
        registers=registers,
        spill_bytes=spill_bytes,
        tensor_cores=uses_tensor_cores,
    )


def config_text(kernel: Any, arguments: dict[str, Any], options: dict[str, Any]) -> str:
    """A launch's constants and options, such as `BLOCK=128, num_warps=4`."""
    constants = {p.name: arguments[p.name] for p in kernel.params if p.is_constexpr}
    given = {name: options[name] for name in LAUNCH_OPTIONS if options.get(name) is not None}
    return ", ".join(f"{k}={getattr(v, 'value', v)}" for k, v in (constants | given).items())


def check_grid(name: str, grid: tuple[int, ...]) -> None:
    """CUDA refuses a launch beyond these sizes."""
    for axis, (size, most) in enumerate(zip(grid, _MOST_PROGRAMS, strict=True)):
        if size > most:
            raise CannotLaunch(f"{name} has {size:,} programs on axis {axis}, over CUDA's {most:,}")


def _cause(kernel: Any, error: BaseException) -> str:
    line = getattr(getattr(error, "node", None), "lineno", None)
    while error.__cause__ is not None:
        error = error.__cause__
    text = getattr(error, "error_message", None) or str(error) or type(error).__name__
    place = f", at line {kernel.def_file_line_number + line - 1}" if line else ""
    return first_line(text.partition("`ptxas` stderr:\n")[2] or text, 200) + place


@functools.cache
def _usage(cubin: bytes) -> tuple[int, int]:
    """Each thread's registers, and its bytes of local memory, which is where spills go."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        usage = dict(re.findall(r"(\w+):(\d+)", subprocess.check_output(command, text=True)))
    return int(usage["REG"]), int(usage["STACK"]) + int(usage["LOCAL"])
