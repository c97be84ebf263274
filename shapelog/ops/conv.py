"""Convolutions: input [batch, in_channels, *size], weight [out, in / groups, *kernel]."""

import math
from typing import Any

from shapelog.ops.cost import Sizes, flops_rule, sizes_rule
from shapelog.signature import Signature

_FORWARD = (
    *("convolution", "_convolution", "convolution_overrideable"),
    *("cudnn_convolution", "_slow_conv2d_forward"),
)


def _arguments(signature: Signature) -> dict[str, Any]:
    """As `convolution` has them. The backends' own ops lack some."""
    given = signature.arguments
    return {"input": given.get("self"), "dilation": (1,), "groups": 1, "transposed": False, **given}


@sizes_rule(*_FORWARD, "convolution_backward")
def conv_sizes(signature: Signature) -> Sizes:
    args = _arguments(signature)
    batch, in_channels, *size = args["input"].shape
    rows, columns, *kernel = args["weight"].shape
    return {
        "batch": batch,
        "in_channels": in_channels,
        "out_channels": columns * args["groups"] if args["transposed"] else rows,
        "size": tuple(size),
        "kernel": tuple(kernel),
        **{
            name: _per_dimension(args[name], len(size))
            for name in ("stride", "padding", "dilation")
        },
        "groups": args["groups"],
        "transposed": args["transposed"],
    }


def _per_dimension(values: tuple[int, ...], dimensions: int) -> tuple[int, ...]:
    return values * dimensions if len(values) == 1 else values


@flops_rule(*_FORWARD)
def conv_flops(signature: Signature) -> int:
    args = _arguments(signature)
    batch, _, *size = args["input"].shape
    if not args["transposed"]:
        names = ("stride", "padding", "dilation")
        steps = (_per_dimension(args[name], len(size)) for name in names)
        dims = zip(size, args["weight"].shape[2:], *steps, strict=True)
        size = [(n + 2 * pad - gap * (k - 1) - 1) // stride + 1 for n, k, stride, pad, gap in dims]
    return 2 * batch * math.prod(size) * args["weight"].numel


@flops_rule("convolution_backward")
def conv_backward_flops(signature: Signature) -> int:
    """The input's gradient and the weight's each cost one forward pass.

    torch 2.14's counter multiplies the weight's by `groups`, which is work that no kernel does.
    """
    return (conv_flops(signature) or 0) * sum(signature.arguments["output_mask"][:2])
