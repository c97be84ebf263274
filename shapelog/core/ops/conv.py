"""Convolutions: input [batch, in_channels, *size], weight [out, in / groups, *kernel]."""

import math
from typing import Any

from shapelog.core.ops.arguments import Arguments, Unknown
from shapelog.core.ops.family import Columns, Family, Sizes
from shapelog.core.ops.members import OpSet
from shapelog.core.ops.traffic import whole_tensors

# The backends' own ops say these things by their names, where `convolution` has arguments.
_TRANSPOSED = OpSet("*convolution_transpose slow_conv_transpose?d")
_DEPTHWISE = OpSet("_conv_depthwise2d conv_depthwise3d")
_TIME_FIRST = OpSet("conv_tbc")


def _shapes(args: Arguments) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Of the input and the weight, as `convolution` has them."""
    image = args.tensor("input", "self", min_dims=2).shape
    weight = args.tensor("weight", min_dims=3).shape
    if args.op in _TIME_FIRST:  # [time, batch, in] and [kernel, in, out]
        image, weight = (*image[1:], image[0]), weight[::-1]
    if len(image) == len(weight) - 1:
        image = (1, *image)
    if len(image) != len(weight):
        raise Unknown("input")
    return image, weight


def _sizes(args: Arguments) -> Sizes:
    (batch, in_channels, *size), (rows, columns, *kernel) = _shapes(args)
    transposed = args.flag("transposed") or args.op in _TRANSPOSED
    groups = in_channels if args.op in _DEPTHWISE else args.integer("groups", default=1)
    return {
        "batch": batch,
        "in_channels": in_channels,
        "out_channels": columns * groups if transposed else rows,
        "size": tuple(size),
        "kernel": tuple(kernel),
        "stride": args.integers("stride", length=len(size), default=1),
        "padding": args.integers("padding", "pad", length=len(size)),
        "dilation": args.integers("dilation", length=len(size), default=1),
        "groups": groups,
        "transposed": transposed,
    }


def _positions(sizes: Sizes) -> int:
    """The places in one image at which the kernel is applied."""
    if sizes["transposed"]:
        return math.prod(sizes["size"])
    positions = 1
    dimensions = (sizes[name] for name in ("size", "kernel", "stride", "padding", "dilation"))
    for size, kernel, stride, padding, dilation in zip(*dimensions, strict=True):
        if stride < 1:
            raise Unknown("stride")
        reach = dilation * (kernel - 1) + 1
        positions *= (size + 2 * padding - reach) // stride + 1
    return positions


def _gradients_wanted(args: Arguments) -> tuple[int, int]:
    """Whether a backward call computes the input's gradient, and the weight's."""
    of_input, of_weight, _ = args.integers("output_mask", length=3, default=True)
    return of_input, of_weight


def _flops(args: Arguments) -> int:
    """The input's gradient and the weight's each cost one forward pass.

    torch 2.14's counter multiplies the weight's by `groups`, which is work that no kernel does.
    """
    sizes = _sizes(args)
    forward = 2 * sizes["batch"] * _positions(sizes) * args.tensor("weight").numel
    if args.has("grad_output"):
        return forward * sum(_gradients_wanted(args))
    return forward


def _bytes(args: Arguments) -> int:
    if not args.has("grad_output"):
        return whole_tensors(args)
    of_input, of_weight = _gradients_wanted(args)
    read = {}
    if not of_input:
        read["weight"] = 0
    if not of_weight:
        read["input"] = read["self"] = 0
    return whole_tensors(args, read)


def _one_if_alike(sizes: tuple[int, ...]) -> str:
    return "x".join(map(str, sizes[:1] if len(set(sizes)) == 1 else sizes))


def _cells(sizes: Sizes) -> dict[str, Any]:
    return {
        "B": sizes["batch"],
        "Cin": sizes["in_channels"],
        "Cout": sizes["out_channels"],
        "size": _one_if_alike(sizes["size"]),
        "k": _one_if_alike(sizes["kernel"]),
        "s": _one_if_alike(sizes["stride"]) + ("T" if sizes["transposed"] else ""),
        "g": sizes["groups"],
    }


def _brief(cells: dict[str, Any]) -> str:
    text = "{B}x{Cin}>{Cout} @{size} k{k} s{s}".format(**cells)
    return text if cells["g"] == 1 else f"{text} g{cells['g']}"


CONV = Family(
    "conv",
    OpSet(
        """convolution convolution_backward _convolution convolution*_overrideable
        cudnn_convolution* miopen_*convolution* mkldnn_convolution _conv_depthwise2d conv_tbc
        conv_depthwise3d slow_conv* _slow_conv*"""
    ),
    sizes=_sizes,
    flops=_flops,
    bytes=_bytes,
    columns=Columns(
        cells=_cells,
        brief=_brief,
        legend={"Cin": "k: kernel; s: stride, T if transposed; g: groups"},
        foldable=("B", "g"),
    ),
    abbreviations={"convolution": "conv", "backward": "bwd"},
)
