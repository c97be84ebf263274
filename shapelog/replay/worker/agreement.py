"""Whether two implementations gave the same result, as far as their precision allows."""

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from shapelog import torch_private
from shapelog.ops import count_flops, family_of
from shapelog.ops.outputs import is_defined, is_portable
from shapelog.rebuild.call import Call
from shapelog.replay.worker.environment import uses_tf32
from shapelog.signature import Signature
from shapelog.trees import leaves

Outputs = Mapping[str, Any]  # tensors and numbers, by how a message names them
_UNINITIALISED = re.compile(r"aten\.((new_)?empty\w*|resize(_as)?_?)\.")
_TF32_EPS = 2.0**-10
_CHUNK = 1 << 22  # elements compared at a time, so that widening them takes little memory


def outputs_of(signature: Signature, call: Call, result: Any) -> dict[str, Any]:
    """What a call returned, and its inputs as it left them."""
    returns = torch_private.returned_arguments(call.op)
    values = result if isinstance(result, tuple | list) and len(returns) > 1 else (result,)
    named = {
        f"output {index}": value
        for index, (value, argument) in enumerate(zip(values, returns, strict=False))
        if argument is None and is_defined(signature, index) and is_portable(signature, index)
    }
    named |= {f"input `{k}`": v for k, v in call.arguments.items() if leaves(Tensor, v)}
    return dict(_flattened(named))


def _flattened(named: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in named.items():
        if isinstance(value, tuple | list):
            yield from _flattened({f"{name}[{i}]": item for i, item in enumerate(value)})
        elif value is not None:
            yield name, value.detach() if isinstance(value, Tensor) else value


def tolerance(signature: Signature, call: Call, output: Tensor) -> float:
    """The relative error allowed: a few roundings of the result, and a sum's own random walk."""
    family, inputs = family_of(signature.op), leaves(Tensor, call.arguments)
    # fp8 inputs are exact in the wider type that kernels compute in.
    floats = [t for t in inputs if t.is_floating_point() and t.itemsize > 1 and t.dim()]
    rounding = max(torch.finfo(tensor.dtype).eps for tensor in (output, *floats))
    if output.is_cuda and uses_tf32(family):
        rounding = max(rounding, _TF32_EPS)
    work = max([(count_flops(signature) or 0) // 2, *(tensor.numel() for tensor in inputs)])
    terms = work / max(output.numel(), 1)
    if family not in ("pointwise", "foreach", "gemm", "conv"):
        terms = max([terms, *(size for tensor in inputs for size in tensor.shape)])
    summing = min(rounding, torch.finfo(torch.float32).eps) * (16 + 4 * math.sqrt(terms))
    return (3 if family in ("sdpa", "rnn") else 1.5) * rounding + summing  # these round on the way


def error(expected: Tensor, found: Tensor) -> float:
    """The norm of the difference over the norm of `expected`.

    A few wild elements would vanish in that, so it is at least a quarter of the largest
    difference over the largest element.
    """
    squares, peaks = torch.zeros(2, dtype=torch.float64), torch.zeros(2, dtype=torch.float64)
    for wanted, got in zip(_chunks(expected), _chunks(found), strict=True):
        alike = (wanted == got) | (wanted.isnan() & got.isnan())
        finite = wanted.masked_fill(~wanted.isfinite(), 0)
        sizes = torch.stack([(wanted - got).masked_fill(alike, 0).abs(), finite.abs()])
        squares += sizes.square().sum(1).cpu()
        peaks = torch.maximum(peaks, sizes.amax(1).cpu())
    if squares[1] == 0:  # all zeros, so go by the inputs, whose scale is 1
        squares[1], peaks[1] = max(expected.numel(), 1), 1
    worst = max(float((squares[0] / squares[1]).sqrt()), float(peaks[0] / peaks[1]) / 4)
    return math.inf if math.isnan(worst) else worst


def _chunks(tensor: Tensor) -> Iterator[Tensor]:
    dense = tensor if tensor.layout == torch.strided else tensor.to_dense()
    for chunk in dense.reshape(-1).split(_CHUNK) if dense.numel() else ():
        yield chunk.to(torch.complex128 if chunk.is_complex() else torch.float64)


def _same_moments(expected: Tensor, found: Tensor) -> bool:
    """Whether the mean and the mean square agree within six standard errors."""
    if expected.numel() < 1000 or expected.is_complex():
        return True
    samples = torch.stack([next(_chunks(expected)), next(_chunks(found))])
    for values in (samples, samples.square()):
        variances, means = torch.var_mean(values, 1)
        allowed = 6 * (variances.sum() / values.size(1)).sqrt() + 0.01 * means[0].abs()
        if not (means[0] - means[1]).abs() <= allowed:
            return False
    return True


def _is_random(call: Call) -> bool:
    switches = ("dropout_p", "dropout", "p", "train", "training")
    is_off = any(isinstance(v := call.arguments.get(k), int | float) and not v for k in switches)
    return torch.Tag.nondeterministic_seeded in call.op.tags and not is_off


def _form(value: Any) -> str:
    if not isinstance(value, Tensor):
        return "missing" if value is None else type(value).__name__
    return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)} on {value.device.type}"


def difference(
    signature: Signature,
    call: Call,
    expected: Outputs,
    found: Outputs,
    exact: Outputs | None = None,
) -> str | None:
    """The first way in which `found` is wrong. It may instead be near the `exact` result."""
    is_random = _is_random(call)
    unwritten = tuple(
        f"input `{p.name}`" for p in torch_private.parameters(call.op) if not p.written
    )
    for name, wanted in expected.items():
        got = found.get(name)
        if _form(got) != _form(wanted):
            return f"{name} is {_form(got)}, and the baseline's is {_form(wanted)}"
        if _UNINITIALISED.match(signature.op):
            continue
        wanted, got = torch.as_tensor(wanted), torch.as_tensor(got)
        if wanted.layout == got.layout == torch.strided and torch.equal(wanted, got):
            continue
        if is_random and not name.startswith(unwritten):
            if not _same_moments(wanted, got):
                return f"{name} is random, but its mean or spread is not the baseline's"
        elif not (wanted.is_floating_point() or wanted.is_complex()):
            if unequal := int((wanted.to_dense() != got.to_dense()).sum()):
                return f"{name} differs in {unequal:,} of {wanted.numel():,} elements"
        elif (size := error(wanted, got)) > (allowed := tolerance(signature, call, wanted)):
            truth = (exact or {}).get(name)
            if truth is None or error(truth, got) > max(allowed, 2 * error(truth, wanted)):
                return f"{name} has a relative error of {size:.2g}, and {allowed:.2g} is allowed"
    return None
