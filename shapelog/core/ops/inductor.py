"""Launches of the kernels that Inductor writes, such as `inductor.triton_poi_fused_add_mul`."""

import math
import re
from collections.abc import Collection, Iterable
from typing import Any

from shapelog.core.ops.arguments import Arguments, Unknown
from shapelog.core.ops.family import Family
from shapelog.core.ops.members import OpSet
from shapelog.core.ops.traffic import stored_bytes

_NAME = re.compile(r"(?P<kind>triton_[a-z]+|cpp)_(?:fused_?)?(?P<ops>.*?)_?\d*")
_MOST_READS = 4  # of a larger tensor, as of a table or a cache, a kernel reaches only a part


def _bytes(args: Arguments) -> int:
    """From its tensors alone. A recorded launch has the bytes that its source tells instead."""
    tensors = [tensor for tensor in args.signature.input_tensors if tensor.same_as is None]
    if not tensors:
        raise Unknown("tensors")
    sizes: Any = args.get("sizes", default=())
    elements = math.prod(n for n in sizes[-2:] if isinstance(n, int)) if sizes else math.inf
    return sum(
        stored_bytes(tensor, int(elements) if tensor.numel > _MOST_READS * elements else None)
        for tensor in tensors
    )


INDUCTOR = Family("inductor", OpSet("inductor::*."), bytes=_bytes)


def is_inductors(kernel: str) -> bool:
    """Whether a kernel's name is one that Inductor gives."""
    return kernel.startswith("triton_") and _NAME.fullmatch(kernel) is not None


def launch_of(
    kernel: str, tensors: Iterable[Any], sizes: Iterable[int], known_ops: Collection[str]
) -> tuple[str, dict[str, Any]]:
    """A launch's op and arguments, from what a recording and a trace both know of it."""
    match = _NAME.fullmatch(kernel)
    ops = _split(match["ops"], known_ops) if match else ()
    arguments = {"ops": ops, "tensors": tuple(tensors), "sizes": tuple(sizes)}
    return "inductor." + re.sub(r"_\d+$", "", kernel), arguments


def _split(joined: str, known_ops: Collection[str]) -> tuple[str, ...]:
    """A name has its ops in sorted order, with `_` between them. The longest known one wins."""
    words, ops = joined.split("_") if joined else [], []
    while words:
        lengths = (n for n in range(len(words), 0, -1) if "_".join(words[:n]) in known_ops)
        length = next(lengths, 1)
        ops.append("_".join(words[:length]))
        del words[:length]
    return tuple(filter(None, ops))
