"""What recording and rebuilding both need to do with a tensor."""

from collections.abc import Iterator

from torch import Tensor, nn


def distinct_part(tensor: Tensor) -> Tensor:
    """The tensor with each broadcast dimension cut to one element."""
    dimensions = zip(tensor.shape, tensor.stride(), strict=True)
    return tensor.as_strided([n if step else min(n, 1) for n, step in dimensions], tensor.stride())


def weights_of(module: nn.Module, recurse: bool = True) -> Iterator[Tensor]:
    """Its parameters, even if its class gives `parameters` another meaning."""
    return (weight for _, weight in nn.Module.named_parameters(module, recurse=recurse))
