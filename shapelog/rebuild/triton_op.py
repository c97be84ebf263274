"""A logged Triton launch as an op. The kernel comes from the user's modules, never from a log."""

import sys
from typing import Any

from shapelog._torch.internals import Parameter, PythonOp
from shapelog._util.spelling import setting
from shapelog.capture.triton_launches import LAUNCH_OPTIONS
from shapelog.capture.triton_launches.kernels import (
    find_kernels,
    is_interpreted,
    written_parameters,
)
from shapelog.core.signature import Signature
from shapelog.rebuild.resolve import CannotRebuild


class TritonOp(PythonOp):
    """It launches the kernel itself with the logged constants, so nothing is tuned again."""

    def __init__(self, signature: Signature) -> None:
        name, logged = signature.op.removeprefix("triton."), signature.arguments
        by_keyword = [key for key in logged if key in ("grid", *LAUNCH_OPTIONS)]
        kernels = find_kernels(name)
        if not kernels:
            raise CannotRebuild(
                f"{signature.op} is not defined; name its module in {setting('imports')}"
            )
        fitting = [
            kernel
            for kernel in kernels
            if "grid" in logged and set(logged) == {*kernel.arg_names, *by_keyword}
        ]
        if not fitting:
            raise CannotRebuild(f"the log and the kernel {name} disagree about its arguments")
        if len(fitting) > 1:
            raise CannotRebuild(f"several imported modules define {name}; import only one")
        [self._kernel] = fitting
        self.is_interpreted = is_interpreted(self._kernel)
        names, written = self._kernel.arg_names, written_parameters(self._kernel.fn)
        parameters = [Parameter(key, "Any", True, None, False, key in written) for key in names]
        for key in by_keyword:
            if key not in names:
                default = list(logged[key]) if key == "grid" else logged[key]
                parameters.append(Parameter(key, "Any", False, default, True, False))
        super().__init__(signature.op, parameters, results=0)

    def runs_on(self, device: str) -> bool:
        return device == "cuda" or self.is_interpreted

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        grid = tuple(kwargs.pop("grid"))
        self._kernel[grid](*(tuple(a) if isinstance(a, list) else a for a in args), **kwargs)


def triton_dtype(name: str) -> Any:
    language = sys.modules["triton.language"]  # the kernel's module has imported it
    known = (value for value in vars(language).values() if isinstance(value, language.dtype))
    if found := [dtype for dtype in known if dtype.name == name]:
        return found[0]
    raise CannotRebuild(f"Triton has no dtype {name!r}")


class InductorOp(PythonOp):
    """One of Inductor's kernels. Its tensors can be made again, but a log holds no code to run."""

    def __init__(self, signature: Signature) -> None:
        parameters = [
            Parameter(name, "Any", True, None, False, False) for name, _ in signature.inputs
        ]
        super().__init__(signature.op, parameters, results=0)

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        raise CannotRebuild("a log holds no code for Inductor's kernels")
