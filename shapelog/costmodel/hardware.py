"""What the models of all kernels share: a card's rates per microsecond, and how limits combine."""

from collections.abc import Mapping
from typing import TypeAlias

import numpy as np

from shapelog.core.cards import Card
from shapelog.costmodel.calls import Array, for_each

# One card's fitted constants, by group and name. `scripts/fit/constants.py` says what each means.
Constants: TypeAlias = Mapping[str, Mapping[str, float]]

_SHARPNESS = 3  # 1 would add compute and memory time; infinity would overlap them perfectly


def slower_of(compute_us: Array, memory_us: Array, sharpness: float = _SHARPNESS) -> Array:
    """A roofline with a rounded corner, since no kernel hides the one wholly behind the other."""
    return (compute_us**sharpness + memory_us**sharpness) ** (1 / sharpness)


def as_multiplied(dtypes: Array, allow_tf32: Array) -> Array:
    """The dtypes that products are computed in: `tf32` takes the place of `f32` where it may."""
    return np.where(allow_tf32 & np.isin(dtypes, ("f32", "c64")), "tf32", dtypes)


def flops_per_us(card: Card, dtypes: Array) -> Array:
    """A card without TF32 multiplies in fp32. Any other dtype that it lacks runs as bf16."""

    def rate(dtype: str) -> float:
        return card.peak_flops(dtype) or card.tflops["f32" if dtype == "tf32" else "bf16"] * 1e12

    return for_each(dtypes, rate) * card.clock / 1e6


def instructions_per_us(card: Card) -> float:
    """One for each of an SM's 128 lanes and each cycle, which is how datasheets count fp32 FMAs."""
    lanes_with_fp32 = 0.5 if card.sm == 80 else 1.0
    return card.tflops["f32"] * card.clock * 1e6 / 2 / lanes_with_fp32


def memory_us(moved: Array, card: Card, cached_cost: float) -> Array:
    """At the datasheet's bandwidth. A byte costs `cached_cost` as much if the call fits in L2."""
    cached = 1 / (1 + (moved / (card.l2_mib * 2**20 / 2)) ** 4)
    return moved * (1 - cached * (1 - cached_cost)) / (card.bytes_per_second / 1e6)


def round_up(sizes: Array, multiple: float | Array) -> Array:
    return np.ceil(sizes / multiple) * multiple


def scaled(fit: Mapping[str, float], factors: Mapping[str, float]) -> dict[str, float]:
    """The constants of a kernel that is known by how it differs from another."""
    return {name: value * factors.get(name, 1) for name, value in fit.items()}
