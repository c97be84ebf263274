"""Convolutions. cuDNN runs most as a GEMM of [positions, taps × input channels] with the weight."""

from typing import NamedTuple

import numpy as np

from shapelog.core.cards import Card
from shapelog.costmodel.calls import Array, Calls, allow_tf32
from shapelog.costmodel.hardware import (
    Constants,
    as_multiplied,
    flops_per_us,
    instructions_per_us,
    memory_us,
    round_up,
    slower_of,
)

SLOW_PATHS = {
    "few_channels": "with fewer than 8 input channels, tensor cores multiply mostly padding",
    "odd_channels": "a count of channels is no multiple of 8, so cuDNN pads copies of the tensors",
    "transposes": "tensor cores need channels-last tensors, so cuDNN transposes the input and the "
    "output on every call; `memory_format=torch.channels_last` avoids that",
}

_TILE = 128  # positions, and output channels
_LEAST_OUT_CHANNELS = 32
_ALIGNED_CHANNELS = 8


class Work(NamedTuple):
    """What the time of some convolutions depends on."""

    flops: Array
    positions: Array
    in_channels: Array  # of one group
    out_channels: Array  # of one group
    groups: Array
    taps: Array
    dtype: Array
    bytes: Array
    bias_elements: Array  # of the output, if a second kernel adds a bias to it
    itemsize: Array
    depthwise: Array
    transposed: Array
    volumetric: Array
    few_channels: Array
    odd_channels: Array
    transposes: Array


def takes(calls: Calls) -> Array:
    return calls.in_family("conv") & (calls.number("flops") > 0)


def describe(calls: Calls) -> Work:
    backward = calls.test("op", lambda op: "backward" in op).astype(int)
    image, weight = calls.input(backward), calls.input(backward + 1)
    rows = np.arange(len(calls))
    first_dim = weight.shape.shape[1] - weight.dims.clip(2, weight.shape.shape[1])
    groups = calls.number("groups", default=1).clip(1)
    all_out_channels, in_channels = weight.shape[rows, first_dim], weight.shape[rows, first_dim + 1]
    out_channels = np.maximum(all_out_channels / groups, 1)
    taps = weight.numel / (all_out_channels * in_channels)
    flops = calls.number("flops")
    positions = flops / (2 * weight.numel.clip(1))

    depthwise = (groups > 1) & (in_channels == 1)
    few_channels = (groups == 1) & (in_channels < _ALIGNED_CHANNELS)
    unaligned = (in_channels % _ALIGNED_CHANNELS > 0) | (out_channels % _ALIGNED_CHANNELS > 0)
    channels_first = image.is_contiguous & (image.fastest_dim != first_dim + 1)
    outputs = positions * all_out_channels
    moved = calls.number("bytes")
    least_bytes = image.bytes + weight.bytes + outputs * image.itemsize
    return Work(
        flops=flops,
        positions=positions,
        in_channels=in_channels,
        out_channels=out_channels,
        groups=groups,
        taps=taps,
        dtype=as_multiplied(image.dtype, allow_tf32(calls.rows)),
        bytes=np.where(np.isnan(moved), least_bytes, moved),
        bias_elements=outputs * (calls.input(2).present & (backward == 0) & ~depthwise),
        itemsize=image.itemsize,
        depthwise=depthwise,
        transposed=calls.args_match('"transposed":true', among=backward == 0),
        volumetric=weight.dims == 5,
        few_channels=few_channels,
        odd_channels=unaligned & ~depthwise & ~few_channels,
        transposes=channels_first & ~depthwise & (taps > 1),
    )


def time_us(work: Work, card: Card, constants: Constants) -> Array:
    fit, streaming = constants["conv"], constants["streaming"]

    def streamed_us(moved: Array) -> Array:
        return memory_us(moved, card, streaming["cached_cost"]) / streaming["memory"]

    # Narrow groups, and the three channels of an image, fill only part of a tile.
    least_in = np.where(work.few_channels, constants["alignment"]["least_channels"], 1)
    least_in = np.where(work.groups > 1, fit["least_group_width"], least_in)
    padded_in = np.maximum(round_up(work.in_channels, 4), least_in)
    padded_out = round_up(work.out_channels, _LEAST_OUT_CHANNELS)
    padding = padded_in * padded_out / (work.in_channels * work.out_channels)
    tiles = np.ceil(work.positions / _TILE) * work.groups * np.ceil(padded_out / _TILE)
    busy_share = np.minimum(tiles / card.processors, 1)
    is_pointwise = work.taps == 1
    efficiency = np.where(is_pointwise, fit["pointwise_compute"], fit["compute"])
    rate = flops_per_us(card, work.dtype) * constants["gemm"]["compute"] * efficiency
    compute = work.flops * padding / (rate * busy_share)
    traffic = np.where(is_pointwise, fit["pointwise_traffic"], fit["traffic"])
    dense = slower_of(compute, streamed_us(work.bytes) * traffic)
    copies = work.transposes * fit["transpose_traffic"] + work.odd_channels * fit["padding_traffic"]
    dense = dense + streamed_us(work.bytes) * copies + 2 * streaming["latency_us"] * (copies > 0)

    outputs = work.positions * work.groups * work.out_channels
    per_output = fit["depthwise_output_instructions"]
    instructions = outputs * (per_output + work.taps * fit["depthwise_tap_instructions"])
    depthwise_memory = streamed_us(work.bytes) * fit["depthwise_traffic"]
    depthwise = slower_of(instructions / instructions_per_us(card), depthwise_memory)

    add = constants["strided"]
    bias_compute = work.bias_elements * add["instructions"] / instructions_per_us(card)
    bias_memory = streamed_us(2 * work.bias_elements * work.itemsize) * add["traffic"]
    bias = slower_of(bias_compute, bias_memory) + add["latency_us"] * (work.bias_elements > 0)
    forms = constants["conv_forms"]
    slower_forms = {
        "transposed": work.transposed,
        "volumetric": work.volumetric & ~work.few_channels,
        "transposed_volumetric": work.transposed & work.volumetric,
        "transposed_grouped": work.transposed & (work.groups > 1),
        "fp32_depthwise": work.depthwise & (work.itemsize == 4),
    }
    products = np.where(work.depthwise, depthwise, dense)
    products = products * np.prod([forms[name] ** has for name, has in slower_forms.items()], 0)
    at_peak = work.flops / flops_per_us(card, work.dtype)
    return constants["gemm"]["latency_us"] + np.maximum(products, at_peak) + bias
