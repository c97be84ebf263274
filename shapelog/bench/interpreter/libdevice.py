"""CUDA's libdevice, which Triton's interpreter lacks, in terms of torch's functions."""

import functools
import re
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

from shapelog.bench.interpreter.faults import CannotJudge
from shapelog.bench.interpreter.numerics import numpy_dtype

# Those that torch lacks, or has under the same name with another meaning.
_OWN: dict[str, Callable[..., torch.Tensor]] = {
    **dict.fromkeys(("rint", "nearbyint", "llrint"), torch.round),
    **dict.fromkeys(("round", "llround"), lambda x: (x.abs() + 0.5).floor().copysign(x)),
    **dict.fromkeys(("finite", "isfinited"), torch.isfinite),
    "divide": torch.div,
    "rcp": torch.reciprocal,
    "exp10": lambda x: 10**x,
    "cbrt": lambda x: (x.abs() ** (1 / 3)).copysign(x),
    "fma": lambda x, y, z: x * y + z,
    "saturate": lambda x: x.clamp(0, 1),
    "normcdf": torch.special.ndtr,
    "normcdfinv": torch.special.ndtri,
    "remainder": lambda x, y: x - (x / y).round() * y,
}
_AFFIXES = re.compile(r"^fast_|_r[nzdu]$")  # which only choose how the last bit is rounded


@functools.cache
def stand_in(name: str) -> Callable[..., Any]:
    """For the function of this name. It raises `CannotJudge` when called, if there is none."""
    plain = _AFFIXES.sub("", name)
    spellings = plain, plain.removesuffix("f")
    found = (_OWN.get(n) or getattr(torch, n, getattr(torch.special, n, None)) for n in spellings)
    function: Any = next(filter(callable, found), None)

    def call(*operands: Any) -> Any:
        if function is None:
            raise CannotJudge(f"the interpreter lacks libdevice's {name}")
        tensors = [interpreter.interpreter_semantic.to_tensor(operand) for operand in operands]
        exact = function(*(torch.from_numpy(t.handle.data.astype(np.float64)) for t in tensors))
        dtype = tl.int64 if name.startswith("ll") else tensors[0].dtype
        dtype = tl.int1 if exact.dtype == torch.bool else dtype
        handle = interpreter.TensorHandle(exact.numpy().astype(numpy_dtype(dtype)), dtype)
        is_block = any(tensor.type.is_block() for tensor in tensors)
        return tl.tensor(handle, tl.block_type(dtype, list(exact.shape)) if is_block else dtype)

    return call
