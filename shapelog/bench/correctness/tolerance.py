"""How far from the true result a right kernel may be. docs/checking.md gives the reasons."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from shapelog.core.ops import count_flops, family_of, family_record
from shapelog.core.ops.members import OpSet
from shapelog.core.ops.regions import REGION_FAMILIES
from shapelog.core.signature import Signature

_FP32_EPS = 2.0**-23
_TF32_EPS = 2.0**-10
# On harsh inputs the terms of a sum are nearly equal, so their roundings all go the same way.
_ALIGNED_ROUNDINGS = 2.5
_FEW = 16  # elements; the limit for one is set for the worst of millions, and these need less
_ELEMENTWISE = ("pointwise", "foreach")
_FOREACH_SUMS = OpSet("_foreach_norm _foreach_powsum")
# Their usual formulas add or subtract 1, so their errors are on that scale however small they are.
_AROUND_ONE = OpSet(
    """gelu* silu* mish* elu* celu sigmoid* tanh* softplus* log_sigmoid* hardswish* hardsigmoid*
    glu* erf erfc expm1 log1p logit* sinh asinh atanh logaddexp* binary_cross_entropy*
    soft_margin_loss* *rnn* _thnn_fused_*"""
)


@dataclass(frozen=True)
class Tolerance:
    """How far off one result may be."""

    relative: float  # the root-mean-square error, as a share of the result's local scale
    floor: float  # the least scale
    stored: float  # for an update in place: the error of storing it, as a share of the value
    bias: float | None  # the part of `relative` that need not average out; None if none need
    input_move: float  # how far inputs are moved to see how roundings on the way grow


def uses_tf32(family: str) -> bool:
    """`allow_tf32` raises when read, once anyone has set `fp32_precision`."""
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    backend = {"gemm": matmul, "sdpa": matmul}.get(family) or getattr(cudnn, family, None)
    return getattr(backend, "fp32_precision", None) == "tf32"


class ErrorModel:
    """The tolerances of one call's results."""

    def __init__(self, signature: Signature, device: str, tf32: bool = False) -> None:
        self._signature, self._family = signature, family_of(signature.op)
        # fp8 inputs are exact in the wider type that kernels compute in, and so are scalars.
        specs = [spec for spec in signature.input_tensors if spec.is_floating]
        dtypes = {getattr(torch, s.torch_dtype) for s in specs if s.itemsize > 1 and s.shape}
        self._input_eps = max((torch.finfo(dtype).eps for dtype in dtypes), default=0.0)
        kind = "gemm" if self._family in REGION_FAMILIES else self._family
        # cuDNN's setting is on by default, and means nothing to a CPU. Read before any kernel runs.
        tf32 = tf32 or (uses_tf32(kind) and (device == "cuda" or kind in ("gemm", "sdpa")))
        multiplies_fp32 = bool(count_flops(signature)) and self._input_eps == _FP32_EPS
        self.refuses_tf32 = multiplies_fp32 and not tf32
        if multiplies_fp32 and tf32:
            self._input_eps = _TF32_EPS
        self._largest_input = max((spec.numel for spec in signature.input_tensors), default=1)
        self._products = (count_flops(signature) or 0) // 2

    def tolerance(self, result: Tensor, is_normal: bool) -> Tolerance:
        """For one of the baseline's results, on normal or on harsh inputs."""
        number = torch.finfo(result.dtype)
        eps = max(number.eps, self._input_eps)
        # A rounding errs by up to eps / 2. The last, of the result itself, by half that on average.
        rounding = (family_record(self._signature.op).tolerance_factor + 0.5) * eps / 2
        terms = self._terms(result)
        summing = 16 + 4 * math.sqrt(terms)  # a random walk, after a few inexact functions
        if not is_normal:
            summing += terms / 4
        summing *= min(eps, _FP32_EPS)
        relative = rounding * (1 if is_normal else _ALIGNED_ROUNDINGS)
        if result.numel() < _FEW:
            relative /= 2
        relative += summing
        # A scalar that is rounded twice moves every element the same way.
        bias = (eps + summing) / relative if is_normal else None

        floor = number.tiny
        if number.tiny < 2.0**-100:  # hardware may flush such a dtype's subnormals to zero
            floor = number.tiny / relative
        if self._signature.op in _AROUND_ONE:
            floor = 1.0
            if not is_normal and result.numel():
                floor = max(floor, float(result.nan_to_num(0, 0, 0).abs().max()))
        return Tolerance(relative, floor, 0.75 * number.eps, bias, (rounding + summing) / 2)

    def _terms(self, result: Tensor) -> float:
        """How many numbers are added up for each element of a result."""
        if self._family in _ELEMENTWISE and self._signature.op not in _FOREACH_SUMS:
            return 1
        if self._family in REGION_FAMILIES:  # each sums along a row, or over the rows
            first = self._signature.input_tensors[0]
            lengths = (n for spec in self._signature.input_tensors for n in spec.shape)
            return max([first.numel // max((*first.shape[-1:], 1)), *lengths])
        sizes = [result.numel()]
        if self._family == "norm":  # each element depends on a statistic
            sizes += [spec.numel for spec in self._signature.output_tensors if spec.numel]
        terms = max(self._products, self._largest_input) / max(min(sizes), 1)
        if self._family in ("gemm", "conv"):
            return terms
        return max([terms, *(n for spec in self._signature.input_tensors for n in spec.shape)])
