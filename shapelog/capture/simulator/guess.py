"""Plausible values for results that are too costly to compute."""

from typing import Any

import torch

from shapelog.capture.simulator.layout import CPU, Layout
from shapelog.core.ops import bare_name, family_of

_INDEX_RESULTS = {"argmax", "argmin", "max", "min", "topk", "sort", "kthvalue", "median", "mode"}
_USUALLY_TRUE = {"all", "isfinite", "ne", "_nested_tensor_from_mask_left_aligned"}
_USUALLY_FALSE = {"any", "isnan", "isinf", "isposinf", "isneginf", "eq"}
_POSITIVE_FAMILIES = {"loss", "reduction", "softmax", "foreach", "random"}


def guess_into(results: list[torch.Tensor], op: Any, arguments: dict[str, Any]) -> None:
    """Fill `results`, which start as zeros. Tensors in `arguments` are given as `Layout`s."""
    name = bare_name(op)
    for result in results:
        if 0 in result.stride() and result.numel() > 1:
            continue
        if result.dtype == torch.bool:
            result.bernoulli_(_chance_of_true(name))
        elif result.is_floating_point() or result.is_complex():
            positive = family_of(str(op)) in _POSITIVE_FAMILIES
            draw = torch.rand if positive else torch.randn
            result.copy_(draw(result.shape, dtype=torch.float32, device=CPU))
        elif name in _INDEX_RESULTS or name == "multinomial":
            _guess_indices(result, arguments["self"], arguments.get("dim", -1), name)


def _guess_indices(result: torch.Tensor, source: Layout, dim: int | None, name: str) -> None:
    flat = dim is None or not source.shape
    choices = source.numel if flat else source.shape[dim or 0]
    if name in ("topk", "sort") and not flat:  # no index comes twice in a row of these
        rows = result.movedim(dim or 0, -1)
        start = torch.randint(max(choices, 1), (*rows.shape[:-1], 1), device=CPU)
        rows.copy_((start + torch.randperm(choices, device=CPU)[: rows.size(-1)]) % choices)
    elif result.numel():
        result.random_(choices)


def _chance_of_true(name: str) -> float:
    if name in _USUALLY_TRUE:
        return 1.0
    return 0.0 if name in _USUALLY_FALSE else 0.5
