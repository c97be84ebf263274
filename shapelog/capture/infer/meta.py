"""Asking torch's meta kernels for a call's results.

The rules here cover the ops that have none, or whose shapes or dtypes are not the CUDA kernel's.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shapelog._torch import internals
from shapelog._util.trees import map_leaves

aten = torch.ops.aten
Rule = Callable[..., Any]
_RULES: dict[tuple[str, Any], Rule] = {}


def shape_rule(*ops: Any, device: str = "cuda") -> Callable[[Rule], Rule]:
    """Registers a function from the op and its arguments by name, as meta tensors, to results."""

    def register(rule: Rule) -> Rule:
        _RULES.update({(device, op): rule for op in ops})
        return rule

    return register


def with_defaults(op: Any, arguments: dict[str, Any]) -> dict[str, Any]:
    return {p.name: arguments.get(p.name, p.default) for p in internals.parameters(op)}


def infer(op: Any, arguments: dict[str, Any], device: str) -> Any:
    """What the op would return on `device`, as tensors without memory."""
    # Meta kernels answer as a GPU would; under fake tensors they know that it is the CPU.
    on_cpu = device == "cpu"
    place = torch.device("cpu" if on_cpu else "meta")
    with internals.fake_mode() if on_cpu else contextlib.nullcontext():

        def hollow(t: Tensor) -> Tensor:
            return torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device=place)

        swaps = {"device": place, "generator": None, "pin_memory": None}
        given = {k: swaps.get(k, v) for k, v in map_leaves(Tensor, hollow, arguments).items()}
        if any(p.name == "device" for p in internals.parameters(op)):
            given["device"] = place
        rule = _RULES.get((device, op))
        return rule(op, with_defaults(op, given)) if rule else internals.call(op, given)


class FollowingRules(internals.Mode):
    """For code that makes several calls on `meta`, each of which is to answer as a GPU would."""

    def __torch_dispatch__(
        self, op: Any, types: tuple, args: tuple = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if ("cuda", op) not in _RULES:
            return op(*args, **kwargs or {})
        names = (parameter.name for parameter in internals.parameters(op))
        return infer(op, dict(zip(names, args, strict=False), **kwargs or {}), "cuda")


@shape_rule(aten.convolution_backward.default)
def _convolution_backward(op: Any, args: dict[str, Any]) -> tuple:
    bias = args["weight"].new_empty(args["grad_output"].size(1))
    gradients = torch.empty_like(args["input"]), torch.empty_like(args["weight"]), bias
    return tuple(g if on else None for g, on in zip(gradients, args["output_mask"], strict=True))


@shape_rule(aten.cudnn_grid_sampler.default)
def _grid_sample(op: Any, args: dict[str, Any]) -> Tensor:
    return args["self"].new_empty(*args["self"].shape[:2], *args["grid"].shape[1:3])


@shape_rule(aten.cudnn_grid_sampler_backward.default)
def _grid_sample_backward(op: Any, args: dict[str, Any]) -> tuple:
    return args["self"].new_empty(args["self"].shape), args["grid"].new_empty(args["grid"].shape)


@shape_rule(aten.cudnn_affine_grid_generator.default)
def _affine_grid(op: Any, args: dict[str, Any]) -> Tensor:
    return args["theta"].new_empty(args["N"], args["H"], args["W"], 2)


@shape_rule(aten.cudnn_affine_grid_generator_backward.default)
def _affine_grid_backward(op: Any, args: dict[str, Any]) -> Tensor:
    return args["grad"].new_empty(args["N"], 2, 3)


@shape_rule(aten._ctc_loss.default)
def _ctc_loss(op: Any, args: dict[str, Any]) -> tuple:
    scores = args["log_probs"]
    steps, batch, _ = scores.shape
    states = 2 * max(args["target_lengths"]) + 1
    return scores.new_empty(batch), scores.new_empty(batch, steps, states)


@shape_rule(aten._cudnn_ctc_loss.default, aten._cudnn_ctc_loss.Tensor)
def _cudnn_ctc_loss(op: Any, args: dict[str, Any]) -> tuple:
    scores = args["log_probs"]
    return scores.new_empty(scores.size(1)), scores.new_empty(scores.shape)


@shape_rule(aten._ctc_loss_backward.default, aten._ctc_loss_backward.Tensor)
def _ctc_loss_backward(op: Any, args: dict[str, Any]) -> Tensor:
    return args["log_probs"].new_empty(args["log_probs"].shape)


@shape_rule(aten._pin_memory.default, device="cpu")
def _pin_memory(op: Any, args: dict[str, Any]) -> Tensor:
    return torch.empty_like(args["self"])


@shape_rule(aten.normal.Tensor_Tensor)
def _normal(op: Any, args: dict[str, Any]) -> Tensor:
    return internals.call(op, args).to(args["mean"].dtype)  # the meta kernel promotes


@shape_rule(aten._transformer_encoder_layer_fwd.default)
def _encoder_layer(op: Any, args: dict[str, Any]) -> Tensor:
    return args["src"].new_empty(args["src"].shape)


@shape_rule(
    aten.fake_quantize_per_tensor_affine_cachemask.default,
    aten.fake_quantize_per_channel_affine_cachemask.default,
    aten._fake_quantize_per_tensor_affine_cachemask_tensor_qparams.default,
)
def _fake_quantize(op: Any, args: dict[str, Any]) -> tuple:
    return torch.empty_like(args["self"]), torch.empty_like(args["self"], dtype=torch.bool)


@shape_rule(aten._weight_int4pack_mm.default)
def _int4_mm(op: Any, args: dict[str, Any]) -> Tensor:
    return args["self"].new_empty(args["self"].size(0), 8 * args["mat2"].size(0))


@shape_rule(aten._scaled_mm.default)
def _scaled_mm(op: Any, args: dict[str, Any]) -> Tensor:
    """The meta kernel does not know every layout of a scale for each block of 128 by 128."""
    (m, k), n = args["self"].shape, args["mat2"].size(1)
    if (args["scale_a"].shape, args["scale_b"].shape) == ((m, k // 128), (k // 128, -(-n // 128))):
        return args["self"].new_empty(m, n, dtype=args["out_dtype"])
    return internals.call(op, args)


@shape_rule(aten._grouped_mm.default)
def _grouped_mm(op: Any, args: dict[str, Any]) -> Tensor:
    """CUDA takes fp32 too, by a loop over the groups."""
    if args["self"].dtype != torch.float32 or args["mat2"].dtype != torch.float32:
        return internals.call(op, args)
    left, right = args["self"], args["mat2"]
    groups = [len(args["offs"])] if left.dim() == right.dim() == 2 else []
    groups = [left.size(0)] if left.dim() == right.dim() == 3 else groups
    return left.new_empty(*groups, left.size(-2), right.size(-1))
