"""What replaying each signature will cost on this machine."""

from collections.abc import Callable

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
