"""What replaying each signature will cost on this machine."""

import contextlib
from collections.abc import Callable
from pathlib import Path

import psutil

from shapelog.core.ops import count_flops, named_sizes
from shapelog.core.signature import Signature

_TELLING_FLOPS = 10**7  # a smaller call's time says little about the device's rate


class CostModel:
    """Estimates how long a call takes here: from a small product at first, then from its like."""

    def __init__(self, device: str, probe: Callable[[str, bool, bool], float]) -> None:
        self._probe = probe  # FLOP/s, from a dtype and whether each operand is transposed
        self._byte_rate = 2e11 if device == "cuda" else 2e9
        self._rates: dict[tuple, float] = {}

    def _kind(self, signature: Signature) -> tuple:
        sizes = named_sizes(signature)
        form = (
            signature.input_tensors[0].dtype,
            sizes.get("trans_a", False),
            sizes.get("trans_b", True),
        )
        return signature.op, sizes.get("groups", 1) != 1, *form

    def call_seconds(self, signature: Signature) -> float:
        seconds = signature.footprint / self._byte_rate
        if (flops := count_flops(signature) or 0) >= _TELLING_FLOPS:
            kind = self._kind(signature)
            seconds = max(seconds, flops / (self._rates.get(kind) or self._probe(*kind[2:])))
        return seconds

    def learn(self, signature: Signature, seconds: float) -> None:
        if (flops := count_flops(signature) or 0) >= _TELLING_FLOPS:
            self._rates[self._kind(signature)] = flops / seconds


def interpreter_seconds(signature: Signature) -> float:
    """Roughly what Triton's interpreter takes for a kernel that makes this call."""
    return max(signature.footprint / 2e7, (count_flops(signature) or 0) / 1e9)


def fits_in_memory(signature: Signature, is_checked: bool) -> bool:
    """Whether half of the host's free memory holds a trial. A check keeps copies, some wider."""
    made = (tensor for call in signature.members for tensor in call.output_tensors)
    needed = signature.footprint + sum(tensor.extent * tensor.itemsize for tensor in made)
    free = psutil.virtual_memory().available
    with contextlib.suppress(OSError, ValueError):  # a container's limit, which may be "max"
        free = min(free, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return needed * (10 if is_checked else 2) <= free / 2
