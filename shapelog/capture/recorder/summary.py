"""Six numbers about an integer or boolean tensor, from which valid values can be drawn again."""

from typing import Protocol

import torch

from shapelog._torch.tensors import distinct_part
from shapelog.core.signature import Summary

_DISCRETE = {torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64}
_SAMPLE = 1 << 20  # elements; the range is exact, the rest is judged from a sample this large


class Peek(Protocol):
    """How the recorder reads a tensor, on a real or a simulated device."""

    def __call__(self, tensor: torch.Tensor, plausible: bool = False) -> torch.Tensor | None:
        """Its values, if they can be had. With `plausible`, a simulator's guess will do."""


def readable(tensor: torch.Tensor, plausible: bool = False) -> torch.Tensor | None:
    """The tensor itself, unless it holds no values or reading them would break the program."""
    if tensor.is_meta or (tensor.is_cuda and torch.cuda.is_current_stream_capturing()):
        return None
    return tensor


def summarise(tensor: torch.Tensor, peek: Peek = readable) -> Summary | None:
    plain = tensor.layout == torch.strided and not tensor.is_nested
    if tensor.dtype not in _DISCRETE or not plain or tensor.numel() == 0:
        return None
    if (values := peek(tensor)) is None:
        return None
    values = torch.atleast_1d(distinct_part(values))
    low, high = int(values.min()), int(values.max())
    sample = _sample(values).cpu().long()
    above = sample[sample > low]
    return Summary(
        low=low,
        high=high,
        low_share=round(1 - above.numel() / sample.numel(), 6),
        next_low=int(above.min()) if above.numel() else high,
        ascending=bool((sample[..., 1:] >= sample[..., :-1]).all()),
        distinct=values.numel() <= high - low + 1 and sample.unique().numel() == sample.numel(),
    )


def _sample(values: torch.Tensor) -> torch.Tensor:
    while values.numel() > _SAMPLE:
        longest = max(range(values.dim()), key=values.size)
        values = values[(slice(None),) * longest + (slice(None, None, 3),)]
    return values
