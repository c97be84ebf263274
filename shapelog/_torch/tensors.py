"""What recording and rebuilding both need to do with a tensor."""

from torch import Tensor


def distinct_part(tensor: Tensor) -> Tensor:
    """The tensor with each broadcast dimension cut to one element."""
    dimensions = zip(tensor.shape, tensor.stride(), strict=True)
    return tensor.as_strided([n if step else min(n, 1) for n, step in dimensions], tensor.stride())
