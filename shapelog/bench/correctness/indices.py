"""Results that are places in an input, where equal values leave a kernel a choice."""

import torch
from torch import Tensor

from shapelog.bench.correctness.results import Values, output_name
from shapelog.core.ops.members import OpSet
from shapelog.rebuild.bound import Call

# torch promises no order among ties for these. It does for `argmax`, `max` and a stable sort.
_ALONG_A_DIMENSION = OpSet("topk sort kthvalue median.dim nanmedian.dim mode")
_POOLS = OpSet("max_pool?d_with_indices adaptive_max_pool?d")
_VALUES, _INDICES = output_name(0), output_name(1)


def in_order(call: Call, values: Values) -> Values:
    """An unsorted `topk` may give its results in any order, so they are sorted to be compared."""
    pair = values.get(_VALUES), values.get(_INDICES)
    if call.arguments.get("sorted") is not False or call.op not in _ALONG_A_DIMENSION:
        return values
    if not (isinstance(pair[0], Tensor) and isinstance(pair[1], Tensor)):
        return values
    if pair[0].shape != pair[1].shape or pair[0].dim() != call.arguments["self"].dim():
        return values
    ordered, order = pair[0].sort(call.arguments["dim"])
    return values | {_VALUES: ordered, _INDICES: pair[1].gather(call.arguments["dim"], order)}


def differ_only_in_ties(call: Call, name: str, wanted: Tensor, found: Tensor) -> bool:
    """Whether both sets of indices pick the same values."""
    source, dim = call.arguments.get("self"), call.arguments.get("dim", -1)
    if name != _INDICES or call.arguments.get("stable") or source is None or not source.dim():
        return False
    if call.op in _POOLS:
        dims = 3 if "3d" in str(call.op) else 2
        source, wanted, found = (tensor.flatten(-dims) for tensor in (source, wanted, found))
    elif call.op not in _ALONG_A_DIMENSION:
        return False
    elif found.dim() < source.dim():
        wanted, found = wanted.unsqueeze(dim), found.unsqueeze(dim)
    elif (found.sort(dim).values.diff(dim=dim) == 0).any():  # one place is given twice
        return False
    if found.min() < 0 or found.max() >= source.size(dim):
        return False
    return torch.equal(source.gather(dim, wanted), source.gather(dim, found))
