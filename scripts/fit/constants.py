"""Fits the estimator's constants to public measurements, and writes costmodel/constants.json.

    python -m scripts.fit.constants GPU_TIMES [--cache DIR]

It reads only the fitted part of the measurements; `scripts.validate.estimates` judges the rest.
Each card's GEMM and attention constants are fitted to its table of single calls. Then most other
constants are fitted at once, to whole timm models on two GeForce cards and to H100 traces. Last
come those of `kernels.py`.
"""

import copy
from collections.abc import Callable
from pathlib import Path

import numpy as np

from scripts.fit import gpu_times, kernels
from scripts.fit.gpu_times import GEFORCE_CARDS, TABLE_CARDS, Measured
from scripts.fit.solving import argument_parser, solve, write
from shapelog.costmodel.constants import constants_for, shipped

_CALLS_PER_FIT = 1500

# Where each fit starts. A constant that the measurements say little about stays near its start.
GEMM = {
    "latency_us": 2.5,  # of the smallest call
    "compute": 0.8,  # the share of the datasheet's FLOP/s that a large tile reaches
    "memory": 0.85,  # the share of the datasheet's bandwidth
    "cached_cost": 0.6,  # of a byte when the call fits in L2, relative to one from memory
    "write_cost": 1.2,  # of a written byte, relative to one that is read
    "edge_ns": 0.03,  # for an SM to load one element of a tile's edge
    "prologue_steps": 100,  # the start and end of a tile, in steps along k
    "last_wave": 0.5,  # the share of a last wave's idle SMs that is really lost
    "split_us": 2,  # to add up the parts when k is split among SMs
    "overlap": 3,  # how sharp the roofline's corner is
    "throttling": 1.1,  # how many times as slow the longest calls are
    "throttle_us": 500,  # the length of a call that has half of that
}
_ATTENTION = {name: GEMM[name] for name in ("compute", "memory", "cached_cost", "overlap")}
_ATTENTION |= {
    "latency_us": 10,
    "softmax_instructions": 10,  # for each score
    "tile_us": 2,  # to start and end a tile of queries
}
PREFILL = _ATTENTION | {
    "unpacked": 0.5,  # 0 if heads that share keys share a tile, and 1 if they do not
    "edge_keys": 64,  # computed in vain at each edge of a causal mask or window
    "longest_tile": 1,  # how much of the longest tile's time cannot be shared out
}
DECODE = _ATTENTION | {
    "most_splits": 32,  # of one sequence's keys among SMs
    "split_us": 2,
    "key_tile_ns": 5,  # for an SM to read a tile of keys, for each element of the head
}
ALIGNMENT = {
    "misaligned_compute": 2,  # the slowdown of a GEMM whose rows have an odd length
    "misaligned_memory": 1.5,
    "least_channels": 8,  # that an image's three are padded to
}


def _stream(traffic: float, instructions: float, latency_us: float = 1.5) -> dict[str, float]:
    """Bytes moved for each that must be, and instructions for each element."""
    return {"traffic": traffic, "instructions": instructions, "latency_us": latency_us}


SHARED = {
    "streaming": {
        "latency_us": 2,
        "cached_cost": 0.6,
        "thread_instructions": 200,  # for each thread of a block that reduces one row
        "plane_ns": 200,  # for one thread to interpolate one pixel
        "bus_gb_per_second": 12,  # from pageable memory; a trace hides transfers, so this stays
    },
    "vectorized": _stream(1, 15),
    "strided": _stream(1, 60),
    "transposing": _stream(1.5, 100),
    "concatenation": _stream(1, 60),
    "strided_concatenation": _stream(1.2, 100),
    "batch_norm": _stream(1, 30),
    "row_norm": _stream(1, 30, latency_us=2.5),
    "group_norm": _stream(1.5, 30, latency_us=4),
    "softmax": _stream(1, 40),
    "long_softmax": _stream(2, 80, latency_us=2.5),
    "reduction": _stream(1, 30, latency_us=3),
    "window": _stream(1.2, 100, latency_us=2.5),
    "gather": _stream(1.2, 80, latency_us=2.5),
    "conv": {
        "compute": 0.85,  # relative to the card's GEMMs
        "pointwise_compute": 0.85,
        "traffic": 1.2,
        "pointwise_traffic": 1.2,
        "transpose_traffic": 2,  # the input and the output are each read and written once more
        "padding_traffic": 0.5,
        "least_group_width": 32,
        "depthwise_traffic": 1.2,
        "depthwise_output_instructions": 60,
        "depthwise_tap_instructions": 10,
    },
}
# From Hopper on, a misaligned GEMM also loses the new tensor-core instructions.
_HOPPER_AND_LATER = ("h100", "h200", "b200")
# A GeForce card has no table. It starts from the L40S, the RTX 4090's chip, and these are fitted.
_GEFORCE_OWN = {
    "gemm": ("compute", "write_cost", "prologue_steps"),
    "prefill": ("compute", "tile_us"),
}

_TRACE_WEIGHT = 12  # one trace counts as much as this many models
_FOLDS = 3
_INTERVAL_QUANTILES = (0.05, 0.95)


def fit_table(group: str, start: dict[str, float], measured: Measured) -> dict[str, float]:
    constants = {"gemm": GEMM, "prefill": PREFILL, "decode": DECODE, "alignment": ALIGNMENT}
    own = constants[group] = dict(start)
    solve(
        [(own, name) for name in own], lambda: np.log(measured.estimate_us(constants) / measured.us)
    )
    return own


def fit_tables(folder: Path) -> dict[str, dict]:
    cards = {}
    for card in TABLE_CARDS:
        part = {"held_out": False, "most": _CALLS_PER_FIT}
        bf16 = fit_table("gemm", GEMM, gpu_times.gemms(folder, card, "bf16", **part))
        own = cards[card] = {"gemm": bf16, "gemm_fp8": dict(bf16)}
        if "f8" in gpu_times.CARDS[card].tflops:
            fp8 = gpu_times.gemms(folder, card, "fp8", **part)
            own["gemm_fp8"] = fit_table("gemm_fp8", GEMM, fp8)
        prefill = gpu_times.attention(folder, card, ["prefill", "encoder"], **part)
        own["prefill"] = fit_table("prefill", PREFILL, prefill)
        decode = gpu_times.attention(folder, card, ["decode"], **part)
        own["decode"] = fit_table("decode", DECODE, decode)
    return cards


def fit_steps(
    tables: dict[str, dict],
    models: list[Measured],
    traces: list[Measured],
    uses: Callable[[str], bool] = lambda model: True,
) -> dict:
    """All the constants. `tables` has those of `fit_tables`, and `uses` picks the timm models."""
    cards = {key: copy.deepcopy(tables[key]) for key in TABLE_CARDS}
    cards |= {key: copy.deepcopy(tables["l40s"]) for key in GEFORCE_CARDS}
    shared, newer, older = copy.deepcopy(SHARED), dict(ALIGNMENT), dict(ALIGNMENT)
    data_centre = {"memory": GEMM["memory"]}
    for key, own in cards.items():
        own["alignment"] = newer if key in _HOPPER_AND_LATER else older
        own["streaming"] = dict(data_centre) if key in GEFORCE_CARDS else data_centre
    groups = [*shared.values(), newer, older, data_centre]
    groups += [cards[key]["streaming"] for key in GEFORCE_CARDS]
    slots = [(group, name) for group in groups for name in group]
    # The card's own share of the bandwidth is that of a vectorized kernel, by definition.
    slots = [slot for slot in slots if slot[0] is not shared["vectorized"] or slot[1] != "traffic"]
    for key in GEFORCE_CARDS:
        cards[key]["gemm"]["compute"] = cards[key]["prefill"]["compute"] = 0.9  # no power limit
        for group in ("gemm", "gemm_fp8"):
            cards[key][group]["memory"] = GEMM["memory"]  # no error correction
            cards[key][group]["throttling"] = 1
        cards[key]["gemm"]["write_cost"] = GEMM["write_cost"]
        slots += [(cards[key][group], n) for group, names in _GEFORCE_OWN.items() for n in names]
    # The kernels that `kernels.py` fits keep their constants meanwhile.
    known = shipped()
    shared |= {name: known["shared"][name] for name in kernels.SHARED}
    for key, own in cards.items():
        own |= {name: known["cards"][key][name] for name in kernels.OWN}
    fit = {"shared": shared, "cards": cards}

    latest: dict[int, tuple[dict, np.ndarray]] = {}

    def estimate_us(part: Measured) -> np.ndarray:
        """Many constants belong to one card, and leave the others' estimates as they were."""
        constants = constants_for(part.card, fit)
        if id(part) not in latest or latest[id(part)][0] != constants:
            latest[id(part)] = constants, part.estimate_us(constants)
        return latest[id(part)][1]

    def errors() -> np.ndarray:
        """Of each model, each row of a trace, and each whole trace."""
        ratios = [estimate_us(part) / part.us for part in models]
        for trace in traces:
            estimates, timed = estimate_us(trace), trace.us > 0
            ratios += [
                estimates[timed].clip(1) / trace.us[timed],
                [estimates.sum() / trace.us.sum()],
            ]
        return np.log(np.concatenate(ratios))

    weights = [list(map(uses, part.names)) for part in models]
    for trace in traces:
        # Between equal weights and shares of the time: a small kernel has something to teach too.
        roots = np.sqrt(trace.us[trace.us > 0])
        weights += [_TRACE_WEIGHT * roots / roots.sum(), [1]]
    solve(slots, errors, np.concatenate(weights), steps=7)
    for key in GEFORCE_CARDS:
        gain = cards[key]["gemm"]["compute"] / tables["l40s"]["gemm"]["compute"]
        cards[key]["gemm_fp8"]["compute"] = min(gain * cards[key]["gemm_fp8"]["compute"], 1)
    return fit


def fitted_part(folder: Path, cache: Path) -> tuple[list[Measured], dict[str, Measured]]:
    """The timm models on each GeForce card, and the H100 traces."""
    gpu_times.log_timm_steps(folder, cache, "eval")
    models = [gpu_times.timm(folder, cache, key, "eval", held_out=False) for key in GEFORCE_CARDS]
    traces = gpu_times.traces(folder, cache)
    return models, {name: trace for name, trace in traces.items() if name.startswith("h100")}


def left_out_traces(tables: dict, models: list[Measured], traces: dict) -> dict[str, np.ndarray]:
    """The estimate of each row of each trace, by a fit that has not seen that trace."""
    estimates = {}
    for name, trace in traces.items():
        fit = fit_steps(tables, models, [other for other in traces.values() if other is not trace])
        estimates[name] = trace.estimate_us(constants_for(trace.card, fit))
    return estimates


def fit_intervals(tables: dict, models: list[Measured], traces: dict) -> dict[str, list[float]]:
    """From the errors on steps that a fit has not seen, by cross-validation in the fitted part."""
    names = sorted({name for part in models for name in part.names})
    ratios = []
    for fold in range(_FOLDS):
        unseen = set(names[fold::_FOLDS])
        fit = fit_steps(tables, models, [*traces.values()], (set(names) - unseen).__contains__)
        for part in models:
            found = part.us / part.estimate_us(constants_for(part.card, fit))
            ratios += list(found[[name in unseen for name in part.names]])
    low, high = np.quantile(ratios, _INTERVAL_QUANTILES)
    left_out = left_out_traces(tables, models, traces)
    of_traces = [traces[name].us.sum() / estimates.sum() for name, estimates in left_out.items()]
    wider = [min(low, *of_traces), max(high, *of_traces)]
    geforce = {key: [low, high] for key in GEFORCE_CARDS}
    return dict.fromkeys((*TABLE_CARDS, "datasheet"), wider) | geforce


def main() -> None:
    arguments = argument_parser(__doc__).parse_args()
    tables = fit_tables(arguments.folder)
    models, traces = fitted_part(arguments.folder, arguments.cache)
    fit = fit_steps(tables, models, list(traces.values()))
    gpu_times.log_timm_steps(arguments.folder, arguments.cache, "compiled")
    fit = kernels.fit_kernels(fit, arguments.folder, arguments.cache)
    write(fit | {"intervals": fit_intervals(tables, models, traces)})


if __name__ == "__main__":
    main()
