"""Judging random ops, whose kernels may each have a random stream of their own.

Every test here refuses a right kernel less than about once in a billion tries.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from shapelog.bench.correctness.memory import named_inputs, same_bits
from shapelog.core.ops import family_of
from shapelog.core.ops.members import OpSet
from shapelog.core.signature import Signature
from shapelog.rebuild.bound import Call

DROPOUTS = OpSet("native_dropout _fused_dropout")
_SWITCHES = ("dropout_p", "dropout", "train", "training")
_LOG_ODDS = 32.0  # against a right kernel failing one test; there may be one for each of many rows
_COARSE_RATE = 2.0**-8  # kernels may draw 8 bits, or a bf16 number, for each element
_ENOUGH_DRAWS = 4096
_MOST_CALLS = 128
_MOST_COMPARED = 1 << 16
_FEWEST_DROPPED = 100  # weights of attention, for the noise that they make to be steady


def is_random(signature: Signature, call: Call) -> bool:
    arguments = signature.arguments
    if family_of(signature.op) == "sdpa":
        return bool(arguments.get("dropout_p"))
    switches = [arguments.get(name) for name in _SWITCHES]
    is_off = any(isinstance(switch, int | float) and not switch for switch in switches)
    return torch.Tag.nondeterministic_seeded in call.op.tags and not is_off


def calls_needed(signature: Signature) -> int:
    """A small op is called until its draws are enough to judge."""
    tensors = signature.output_tensors or signature.input_tensors
    if family_of(signature.op) == "sdpa" or not tensors:
        return 1
    return min(math.ceil(_ENOUGH_DRAWS / max(tensors[0].numel, 1)), _MOST_CALLS)


def keep_rate(call: Call) -> float:
    """`_fused_dropout`'s `p` is the chance of keeping an element, not of dropping it."""
    return call.arguments["p"] if "fused" in str(call.op) else 1 - call.arguments["p"]


def dropped_out(call: Call, mask: Tensor) -> Tensor:
    """What dropout gives with this mask."""
    source, rate = _source(call), keep_rate(call)
    wide = source.to(torch.promote_types(source.dtype, torch.float32), copy=True)
    return wide.mul_(1 / rate if rate else 0.0).mul_(mask).to(source.dtype)


def _source(call: Call) -> Tensor:
    return next(iter(named_inputs(call).values()))


def mask_fault(call: Call, masks: Sequence[Tensor]) -> str | None:
    """How dropout's masks, from calls on the same input, are not fair and independent draws."""
    rate, source = keep_rate(call), torch.atleast_1d(_source(call))
    if not source.numel():
        return None
    kept = torch.stack(list(masks)).view(len(masks), -1, source.size(-1)).float()
    calls, height, width = kept.shape
    columns = kept.sum((0, 1))
    if _is_unlikely(columns.sum(dtype=torch.float64), kept.numel(), rate):
        return f"its mask keeps {kept.mean():.1%} of the elements, and should keep {rate:.1%}"
    if _is_unlikely(columns, calls * height, rate) or _is_unlikely(kept.sum(2), width, rate):
        return "its mask keeps too many or too few in some row or column"

    sample = kept.view(calls, -1)[:, :_MOST_COMPARED]
    values = source.reshape(-1)[:_MOST_COMPARED].float()
    for chosen in (values > values.median(), values.abs() > values.abs().median()):
        if _is_unlikely(sample[:, chosen].sum(), calls * int(chosen.sum()), rate):
            return "its mask depends on the input's values"
    # Two independent draws agree at a known rate. Each draw is in one pair at most.
    agreement = rate**2 + (1 - rate) ** 2
    near = kept[:, : max(_MOST_COMPARED // width, 2)]
    neighbours = {"call": sample, "row": near.transpose(0, 1), "element": sample.T}
    for unit, draws in neighbours.items():
        alike = draws[:-1:2] == draws[1::2]
        if _is_unlikely(alike.sum(), alike.numel(), agreement, 2 * _COARSE_RATE):
            return f"its mask is not drawn afresh for each {unit}"
    return None


def _is_unlikely(hits: Tensor, tries: int, rate: float, slack: float = _COARSE_RATE) -> bool:
    """Chernoff's bound, which holds for few tries too, on the most extreme of some counts."""
    if not tries:
        return False
    for share in (float(hits.min()) / tries, float(hits.max()) / tries):
        nearest = min(max(share, rate - slack), rate + slack)
        sides = (share, nearest), (1 - share, 1 - nearest)
        if tries * sum(p * math.log(p / q) for p, q in sides if p > 0) > _LOG_ODDS:
            return True
    return False


def distribution_fault(call: Call, wanted: list[Tensor], found: list[Tensor]) -> str | None:
    """How a kernel's draws, one tensor for each call, differ from the baseline's."""
    if not wanted[0].numel():
        return None
    theirs, ours = (_as_numbers(torch.stack(side)) for side in (wanted, found))
    if theirs.isfinite().all() and not ours.isfinite().all():
        return "is not finite"
    changes = int((theirs[1:] != theirs[:-1]).sum())
    if changes > 2 * _LOG_ODDS and all(same_bits(found[0], other) for other in found[1:]):
        return "is the same at every call"
    if fault := _support_fault(call, theirs, ours):
        return fault

    # A draw must follow its own element's parameters, so each half of them is tested apart.
    parts = [torch.ones_like(theirs[0], dtype=torch.bool)]
    for tensor in named_inputs(call).values():
        if tensor.shape == theirs.shape[1:] and tensor.is_floating_point():
            upper = tensor.float() > tensor.float().median()
            parts += [upper, ~upper]
    samples = [(theirs[:, part], ours[:, part]) for part in parts]
    if call.op in _MULTINOMIAL:  # the chance of what was picked shows whether it follows the input
        chances = call.arguments["self"].expand(len(theirs), *call.arguments["self"].shape)
        samples.append((chances.gather(-1, theirs.long()), chances.gather(-1, ours.long())))
    grain = torch.finfo(wanted[0].dtype).eps if wanted[0].is_floating_point() else 0.0
    if any(_differ(one, other, 2 * grain) for one, other in samples):
        return "is random, but not distributed as the baseline's is"
    return None


_MULTINOMIAL = OpSet("multinomial")
_PERMUTATIONS = OpSet("randperm")
_UNIT_INTERVAL = OpSet("rand rand_like bernoulli")


def _as_numbers(draws: Tensor) -> Tensor:
    if draws.is_complex():
        return torch.view_as_real(draws)
    return draws.float() if draws.is_floating_point() and draws.itemsize < 8 else draws.double()


def _support_fault(call: Call, theirs: Tensor, ours: Tensor) -> str | None:
    low, high = -math.inf, math.inf
    if call.op in _UNIT_INTERVAL:
        low, high = 0, 1
    elif call.op in _MULTINOMIAL:
        low, high = 0, call.arguments["self"].size(-1) - 1
    elif isinstance(call.arguments.get("high"), int):
        low, high = call.arguments.get("low", 0), call.arguments["high"] - 1
    elif call.op in _PERMUTATIONS:
        low, high = 0, theirs.size(-1) - 1
    if ours.min() < low or ours.max() > high:
        return f"has values outside [{low}, {high}]"
    is_distinct = call.op in _PERMUTATIONS or call.arguments.get("replacement") is False
    if is_distinct and (ours.sort(-1).values.diff(dim=-1) == 0).any():
        return "has the same index twice"
    return None


def _differ(one: Tensor, other: Tensor, slack: float) -> bool:
    """The two-sample Kolmogorov-Smirnov test, on evenly spaced draws."""
    step = one.numel() // _MOST_COMPARED * 2 + 1
    one, other = (side.flatten()[::step].float().sort().values for side in (one, other))
    if not len(one):
        return False
    points = torch.cat([one[:: len(one) // 512 + 1], other[:: len(one) // 512 + 1]])
    below = [torch.searchsorted(side, points, right=True) for side in (one, other)]
    distance = float((below[0] - below[1]).abs().max()) / len(one)
    return distance > slack + math.sqrt(_LOG_ODDS * 0.75 / len(one))


def has_steady_noise(call: Call, weights: int) -> bool:
    """Whether attention with this many weights drops enough of them to judge its dropout."""
    rate = call.arguments["dropout_p"]
    return weights * min(rate, 1 - rate) >= _FEWEST_DROPPED


def attention_noise_fault(
    steady: Tensor, wanted: Tensor, found: Tensor, rounding: float, is_backward: bool
) -> str | None:
    """Dropout leaves attention's mean at the `steady` result, and adds noise of a known size.

    The baseline's result, `wanted`, gives that size. Rows are independent, but a few may carry
    most of the noise, so they count for less than their number.
    """
    seen = steady.isfinite()
    steady = steady.float().nan_to_num(0.0, 0.0, 0.0)
    theirs, ours = ((side.float() - steady).masked_fill_(~seen, 0) for side in (wanted, found))
    sizes = steady.norm(dim=-1, keepdim=True)
    sizes = sizes.clamp(
        min=max(float(sizes.median()), 1e-30)
    )  # a causal call's first rows are large
    steady, theirs, ours = steady / sizes, theirs / sizes, ours / sizes
    row_noise = theirs.square().sum(-1).double()
    signal, noise = float(steady.square().sum()), float(row_noise.sum())
    if not ours.isfinite().all():
        return "is not finite"
    if not noise > signal * (2 * rounding) ** 2 or not signal:  # it is lost in the rounding
        return None
    rows = noise**2 / float(row_noise.square().sum())
    # Going backward, a kernel cannot use the mask behind the saved output, which adds some noise.
    margin = math.exp(9 / math.sqrt(rows)) * (2 if is_backward else 1.1)
    ratio = float(ours.square().sum()) / noise
    if not 1 / margin < ratio < margin:
        return f"has {math.sqrt(ratio):.2g} times the noise that `dropout_p` should give it"
    drift = float((ours * steady).sum()) / signal
    by_row = [float((side * steady).sum(-1).norm()) / signal for side in (theirs, ours)]
    if abs(drift) > rounding + 7 * max(by_row):
        return f"is on average {1 + drift:.3g} times what it is without dropout"
    return None
