"""The kinds of input on which a kernel is tried."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from shapelog._torch.internals import parameters
from shapelog.bench.correctness import losses, masking
from shapelog.core.ops import count_flops, family_of
from shapelog.core.ops.members import OpSet
from shapelog.core.ops.regions import MODULE
from shapelog.core.signature import Signature, TensorSpec, tensors_in
from shapelog.rebuild.bound import Call
from shapelog.rebuild.inputs import Draft
from shapelog.rebuild.tensors import Fill

# Drawing numbers would be most of a check's cost, so they repeat sooner than usual. A prime.
_PLAIN = Fill(block=65_521)
_MASKS = ("attn_mask", "attn_bias", "mask")
_EMBEDDING_GRADIENT = OpSet("embedding_dense_backward")
_TINY = 2.0**-28  # below the epsilons of norms and optimizers; its fourth power fits in fp32
_TINY_IN_FP16 = 2.0**-6  # its square is still a normal number
_LARGE = 64.0  # `exp` overflows at 89
_OFFSET = 112.0  # `exp` underflows to zero at -104
_OFFSET_IN_FP32 = 1024.0  # where a variance taken as E[x²] - E[x]² has lost most of its digits
_LARGE_SCORES = 36.0  # the spread of attention's scores; with more, rounding picks the top key

Fills = dict[str, Fill]


@dataclass(frozen=True)
class InputKind:
    """One way to draw a call's inputs."""

    name: str  # as in "on tiny inputs"
    # From the harshest down. The first on which the baseline stays finite is used.
    strengths: tuple[Fills, ...]
    is_normal: bool = False
    alter: Callable[[Draft], None] | None = None  # what is changed in the values that were drawn
    isolates_rows: bool = False  # whether a mean is meant to show a mistake in a few rows

    @property
    def is_harsh(self) -> bool:
        """Whether its values are far from normal in size, so that roundings weigh more."""
        return not self.is_normal and self.alter is None


def normal_kind(signature: Signature) -> InputKind:
    return InputKind("normal", (dict.fromkeys(_operands(signature), _PLAIN),), is_normal=True)


def training_kinds(signature: Signature) -> list[InputKind]:
    """What real batches hold and noise does not: ignored labels, sure predictions and -inf."""
    if not all(spec.numel for spec in signature.input_tensors[:1]):
        return []
    plain, arguments, kinds = normal_kind(signature).strengths, signature.arguments, []
    if losses.is_reduced(signature):
        alter = losses.predict_nearly_all
        kinds.append(InputKind("well predicted", plain, alter=alter, isolates_rows=True))
    if signature.op in losses.WITH_IGNORED and arguments["target"].dtype == "i64":
        kinds.append(InputKind("partly ignored", plain, alter=losses.ignore_labels))
        if losses.is_reduced(signature) and arguments.get("label_smoothing"):
            kinds.append(InputKind("mostly ignored", plain, alter=losses.ignore_most_labels))
        if losses.reduction_of(arguments) == "sum":  # their mean is NaN
            kinds.append(InputKind("wholly ignored", plain, alter=losses.ignore_all_labels))
    if signature.op in _EMBEDDING_GRADIENT and arguments["padding_idx"] >= 0:
        kinds.append(InputKind("partly ignored", plain, alter=_pad_indices))
    if alter_scores := masking.alteration(signature):
        kinds.append(InputKind("masked", plain, alter=alter_scores))
    if signature.op in losses.LINEAR and (cap := arguments.get("softcap")):
        # Normal logits are too small for a cap to matter, and large ones all reach it.
        kinds.append(
            InputKind("nearly capped", (plain[0] | {"x": replace(_PLAIN, scale=cap / 3)},))
        )
    return kinds


def _pad_indices(draft: Draft) -> None:
    indices = draft["indices"]
    is_padding = torch.rand(indices.shape, device=indices.device) < 1 / 3
    draft["indices"] = indices.masked_fill(is_padding, draft["padding_idx"])


def harsh_kinds(signature: Signature, call: Call) -> list[InputKind]:
    """Values that are tiny, large or far from zero."""
    operands = _operands(signature)
    if not operands:
        return []
    names, dtypes = list(operands), {spec.dtype for spec in operands.values()}
    tiny = replace(_PLAIN, scale=_TINY_IN_FP16 if "f16" in dtypes else _TINY)
    if signature.region is not None and signature.op in MODULE.members:
        # Through several layers, harsher values would leave roundings to decide the result.
        inputs = [name for name in names if name not in signature.region.weights][:1]
        fills = {"tiny": tiny, "large": replace(_PLAIN, scale=4.0)}
        plain = dict.fromkeys(names, _PLAIN)
        return [InputKind(n, (plain | dict.fromkeys(inputs, f),)) for n, f in fills.items()]
    large, offsets = _harsh_values(signature, dtypes)

    kinds = [
        InputKind("tiny", (_shrunk(signature, names, tiny),)),
        InputKind("large", tuple(dict.fromkeys(names, fill) for fill in large)),
        InputKind("positively offset", tuple(_shifted(names, size, 1) for size in offsets)),
        InputKind("negatively offset", tuple(_shifted(names, -size, -1) for size in offsets)),
    ]
    written = [parameter.name for parameter in parameters(call.op) if parameter.written]
    if names[0] in written and len(names) > 1:  # so that no update is lost in rounding
        mixed = dict.fromkeys(names, _PLAIN) | {names[0]: tiny}
        kinds.append(InputKind(f"tiny `{names[0]}` and normal other", (mixed,)))
    return kinds


def _operands(signature: Signature) -> dict[str, TensorSpec]:
    """Each argument that holds floats, masks aside, with its first tensor."""
    masks = (*_MASKS, "bias") if family_of(signature.op) == "sdpa" else _MASKS
    operands = {}
    for name, value in signature.inputs:
        floats = [spec for spec in tensors_in(value) if spec.is_floating and spec.numel]
        if floats and name not in masks:
            operands[name] = floats[0]
    return operands


def _shrunk(signature: Signature, names: list[str], tiny: Fill) -> Fills:
    """A product and the bias that is added to it stay of one size, so neither hides the other."""
    fills, family = dict.fromkeys(names, tiny), family_of(signature.op)
    if family == "norm" and "weight" in fills:
        fills["weight"] = _PLAIN
    if family == "sdpa" and "value" in fills:  # every key weighs the same here, so a lost one shows
        fills["value"] = replace(tiny, tail_gain=math.inf)
    bias = "self" if "beta" in signature.arguments else "bias"
    if family in ("gemm", "conv") and bias in fills and signature.output_tensors:
        terms = (count_flops(signature) or 0) / 2 / max(signature.output_tensors[0].numel, 1)
        fills[bias] = replace(tiny, scale=tiny.scale**2 * math.sqrt(max(terms, 1)))
    return fills


def _harsh_values(signature: Signature, dtypes: set[str]) -> tuple[list[Fill], list[float]]:
    """The fills for large inputs and the offsets, each from the harshest down."""
    query = signature.arguments.get("query")
    if family_of(signature.op) == "sdpa" and isinstance(query, TensorSpec):
        # It is the scores that must be large, or far from zero.
        width = max(query.shape[-1], 1)
        scale = abs(signature.arguments.get("scale") or width**-0.5)
        spread = math.sqrt(_LARGE_SCORES / (scale * math.sqrt(width)))
        offset = math.sqrt(_OFFSET / (scale * width))
        return [replace(_PLAIN, scale=spread, tail_gain=1.5)], [offset, 0.5]
    mild = replace(_PLAIN, scale=2.0, tail_gain=2.0)
    if "f16" in dtypes:
        return [replace(_PLAIN, scale=_LARGE / 2), mild], [_OFFSET, 4.0, 0.5]
    large = replace(_PLAIN, scale=_LARGE, tail_gain=math.inf)
    return [large, mild], [_OFFSET if "bf16" in dtypes else _OFFSET_IN_FP32, 4.0]


def _shifted(names: list[str], offset: float, turn: int) -> Fills:
    """With a `turn` of -1 the signs alternate, so that the product of two operands is negative."""
    return {name: replace(_PLAIN, offset=offset * turn**place) for place, name in enumerate(names)}
