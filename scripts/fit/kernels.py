"""Fits the constants of the kernels that have measurements of their own, and keeps all others.

    python -m scripts.fit.kernels GPU_TIMES [--cache DIR]

`scripts.fit.constants` ends with this. Run `scripts.fit.kernelbench_steps` first.
"""

import copy
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from scripts.fit import gpu_times, kernel_times
from scripts.fit.gpu_times import GEFORCE_CARDS, TABLE_CARDS, Measured
from scripts.fit.solving import argument_parser, solve, write
from shapelog.costmodel.constants import constants_for, shipped

COLLECTIVE = {
    "latency_us": 8,
    "step_us": 1,  # for each rank in the node
    "ramp_us": 5,  # for the square root of the MiB sent, while the links are not yet full
    "link": 0.8,  # the share of the datasheet's rate that eight ranks reach
    "growth": 1.1,  # of that share, when the ranks grow e-fold
}
# These are factors on the constants of `prefill`, and of `gemm` or `gemm_fp8`.
BACKEND = dict.fromkeys(("compute", "tile_us", "edge_keys", "softmax_instructions"), 1.0)
GROUPED = dict.fromkeys(("compute", "memory", "latency_us", "edge_ns", "prologue_steps"), 1.0)
_BACKEND_GROUPS = ("flash", "flash_backward", "cudnn", "cudnn_backward")
_FORMS = "transposed volumetric transposed_volumetric transposed_grouped fp32_depthwise"
SHARED = {
    "rms_norm": {"traffic": 1.1, "instructions": 30, "latency_us": 2.5},
    "row_norm_backward": {"traffic": 1.7, "instructions": 60, "latency_us": 6},
    # Here the instructions are those of one operation in the kernel's source.
    "fused_pointwise": {"traffic": 1.05, "instructions": 2, "latency_us": 1.5},
    "fused_reduction": {"traffic": 1.1, "instructions": 2, "latency_us": 2},
    "conv_forms": dict.fromkeys(_FORMS.split(), 1.0),  # how many times as slow each is
}
OWN = (
    dict.fromkeys(kernel_times.COLLECTIVES, COLLECTIVE)
    | dict.fromkeys(_BACKEND_GROUPS, BACKEND)
    | dict.fromkeys(("grouped", "grouped_fp8"), GROUPED)
)
_LAYERS_PER_FIT = 500


def with_starts(fit: dict) -> dict:
    """`fit` with this module's constants at their starts."""
    cards = {key: own | OWN for key, own in fit["cards"].items()}
    cards = {key: {name: dict(group) for name, group in own.items()} for key, own in cards.items()}
    return fit | {"cards": cards, "shared": copy.deepcopy(fit["shared"] | SHARED)}


def _fit(fit: dict, groups: Sequence[dict], parts: Sequence[Measured]) -> None:
    def errors() -> np.ndarray:
        ratios = [part.estimate_us(constants_for(part.card, fit)) / part.us for part in parts]
        return np.log(np.concatenate(ratios))

    slots = [(group, name) for group in groups for name in group]
    solve(slots, errors, bounded=False)  # many are factors, which may pass 1


def _fit_attention(fit: dict, folder: Path) -> None:
    cards = fit["cards"]
    for group in _BACKEND_GROUPS:
        backend, _, backward = group.partition("_")
        parts = kernel_times.attention(folder, backend, bool(backward), held_out=False)
        for key, sm in (("h200", 90), ("b200", 100)):
            _fit(fit, [cards[key][group]], [part for part in parts if part.card.sm == sm])
        # The same kernel at the same rates, so it takes the H200's constants and not its factors.
        ratios = {n: cards["h200"]["prefill"][n] / cards["h100"]["prefill"][n] for n in BACKEND}
        cards["h100"][group] = {n: cards["h200"][group][n] * ratios[n] for n in BACKEND}
    # On the other cards, serving engines run flash attention too.
    flash, backward = cards["h200"]["flash"], cards["h200"]["flash_backward"]
    for key in cards.keys() - {"h100", "h200", "b200"}:
        for group in ("flash_backward", "cudnn_backward"):
            cards[key][group] = {name: backward[name] / flash[name] for name in BACKEND}


def fit_kernels(fit: dict, folder: Path, cache: Path) -> dict:
    fit = with_starts(fit)
    cards, shared = fit["cards"], fit["shared"]
    for kind in kernel_times.COLLECTIVES:
        for key in TABLE_CARDS:
            _fit(fit, [cards[key][kind]], [kernel_times.collectives(folder, key, kind, False)])
        for key in GEFORCE_CARDS:  # which have no NVLink either
            cards[key][kind] = cards["l40s"][kind]
    _fit_attention(fit, folder)
    for group, backward in (("rms_norm", False), ("row_norm_backward", True)):
        _fit(fit, [shared[group]], [kernel_times.norms(folder, backward, held_out=False)])
    for key in TABLE_CARDS:
        for group, fp8 in (("grouped", False), ("grouped_fp8", True)):
            layers = kernel_times.experts(folder, key, fp8, False, _LAYERS_PER_FIT)
            if len(layers.us):
                _fit(fit, [cards[key][group]], [layers])
    problems = gpu_times.kernelbench(folder, cache, lambda problem: not problem.held_out)
    if problems is None:
        sys.exit(f"{cache} has no logs of KernelBench; run scripts.fit.kernelbench_steps first")
    _fit(fit, [shared["conv_forms"]], [problems])
    compiled = [gpu_times.timm(folder, cache, key, "compiled", False) for key in GEFORCE_CARDS]
    _fit(fit, [shared["fused_pointwise"], shared["fused_reduction"]], compiled)
    return fit


def main() -> None:
    arguments = argument_parser(__doc__).parse_args()
    write(fit_kernels(shipped(), arguments.folder, arguments.cache))


if __name__ == "__main__":
    main()
