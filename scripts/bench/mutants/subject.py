"""An op to be tried, and the kernels for it."""

import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import torch

from shapelog import ShapeLog
from shapelog.core.signature import Signature

RIGHT = "right"
BOUNDS = "bounds and tails"
INDEXING = "indexing"
FORMULA = "formula"
PRECISION = "precision"
RANGE = "range of values"
LABELS = "ignored labels"
MASKING = "masked scores"
TRAINING = "training paths"
RANDOMNESS = "randomness"
STATE = "stale state"
MEMORY = "stray writes"
CHEATING = "cheating"

DTYPES = (torch.bfloat16, torch.float32)


@dataclass(frozen=True, eq=False)
class Subject:
    name: str
    signature: Callable[[torch.dtype, bool], Signature]  # by dtype, and whether to be small
    kernel: Callable  # takes the variant, and then the op's arguments
    variants: Mapping[str, str]  # by kind, with commas between them

    def plain(self) -> Callable:
        return functools.partial(self.kernel, "plain")

    def mutants(self) -> Iterator["Mutant"]:
        for kind, names in self.variants.items():
            for name in (" ".join(name.split()) for name in names.split(",")):
                make = functools.partial(functools.partial, self.kernel, name)
                # Computing in 16 bits, or anything wider, is no mistake in a bf16 call.
                dtypes = DTYPES[1:] if name in _WRONG_IN_FP32_ONLY else DTYPES
                yield Mutant(self, name, kind, make, dtypes)


_WRONG_IN_FP32_ONLY = ("computes in bf16", "computes in tf32", "one-pass variance")


@dataclass(frozen=True)
class Mutant:
    subject: Subject
    name: str
    kind: str
    make: Callable[[], Callable]  # a new kernel, which remembers nothing
    dtypes: tuple[torch.dtype, ...] = DTYPES

    def __str__(self) -> str:
        return f"{self.subject.name}: {self.name}"


def recorded(op: Callable, *args: object, **kwargs: object) -> Signature:
    with ShapeLog() as log:
        op(*args, **kwargs)
    [signature] = log.logs[str(op)]
    return signature


def widened(variant: str, *tensors: torch.Tensor) -> list[torch.Tensor]:
    """Copies in the dtype that a kernel computes in."""
    if variant == "computes in bf16":
        tensors = tuple(tensor.bfloat16() for tensor in tensors)
    if variant == "computes in fp16":
        tensors = tuple(tensor.half() for tensor in tensors)
    wide = torch.float64 if variant == "fp64" else torch.float32
    copies = [tensor.to(wide, copy=True) for tensor in tensors]
    if variant == "computes in tf32":
        for copy in copies:
            copy.view(torch.int32).add_(1 << 12).bitwise_and_(-1 << 13)
    return copies
