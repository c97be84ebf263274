"""Matrices that can be factored and solved, and their pivots."""

import torch
from torch import Tensor

from shapelog.rebuild.inputs import Draft, rule


def _identity(like: Tensor) -> Tensor:
    return torch.eye(*like.shape[-2:], dtype=like.dtype, device=like.device)


@rule("linalg_cholesky_ex cholesky")
def _positive_definite(draft: Draft) -> None:
    matrix = draft["self"]
    draft["self"] = matrix @ matrix.mH / max(matrix.size(-1), 1) + _identity(matrix)


@rule("cholesky_inverse cholesky_solve linalg_solve_triangular triangular_solve")
@rule("linalg_lu_solve linalg_ldl_solve")
def _well_conditioned_factor(draft: Draft) -> None:
    """A random triangular matrix is nearly singular, so its diagonal is made to dominate."""
    name = next(name for name in ("LU", "LD", "A", "input2", "self") if name in draft)
    factor = draft[name]
    if factor.layout == torch.strided:
        draft[name] = factor / max(2 * factor.size(-1), 8) + _identity(factor)


@rule("lu_unpack linalg_lu_solve linalg_ldl_solve")
def _pivots(draft: Draft) -> None:
    """They count from 1, and row i is swapped with itself or a later one."""
    name = "LU_pivots" if "LU_pivots" in draft else "pivots"
    pivots = draft[name]
    if pivots.numel():
        first = torch.arange(1, pivots.size(-1) + 1)
        later = 0 if "LD" in draft else torch.rand(pivots.shape) * (pivots.size(-1) + 1 - first)
        draft[name] = (first + later).long().expand(pivots.shape)


@rule("_linalg_check_errors")
def _no_errors(draft: Draft) -> None:
    draft["info"] = torch.tensor(0)
