"""A replay's results as the page holds them."""

import math
from collections.abc import Mapping
from typing import Any

import pyarrow as pa

from shapelog.bench.replay.files import Saved
from shapelog.bench.replay.outcomes import Status
from shapelog.bench.replay.results import Result, stop_text
from shapelog.core.ops import family_of
from shapelog.report.page.calls import main_dtypes

_FIELDS = """id mask op signature shape count models model_counts impl position status reason
    median_us speedup speedup_low speedup_high verdict tflops gb_per_s peak_share checked check_note
    overhead_bound drift throttle_reasons timer launch_us traceback output
    with_forward training_id"""
_ENVIRONMENT = ("device", "device_name", "torch", "threads")
# The environment's values that differ from a replay's defaults, and the flags that ask for them.
_SWITCHES = (
    ("tf32_matmul", True, "--tf32"),
    ("tf32_cudnn", False, "--no-tf32"),
    ("reduced_precision_bf16", False, "--no-reduced-precision"),
    ("cudnn_benchmark", True, "--cudnn-benchmark"),
)


def pack_results(saved: Saved) -> dict[str, Any]:
    texts = pa.chunked_array([[result.signature for result in saved.results]], pa.string())
    rows = [
        _row(result) | {"dtype": dtype}
        for result, dtype in zip(saved.results, main_dtypes(texts).to_pylist(), strict=True)
    ]
    impls = sorted({(result.position, result.impl) for result in saved.results})
    flags = [word for _, impl in impls for word in ("--impl", impl)]
    was_timed = any(result.median_us for result in saved.results)
    has_run = any(result.status == Status.OK for result in saved.results)
    if len(impls) > 1 and has_run and not was_timed:
        flags.append("--check-only")
    return {
        "rows": rows,
        "stopped": stop_text(saved.results),
        "environment": {name: _finite(saved.environment.get(name)) for name in _ENVIRONMENT},
        "flags": [*flags, *_setting_flags(saved.environment)],
    }


def _row(result: Result) -> dict[str, Any]:
    row = {name: _finite(getattr(result, name)) for name in _FIELDS.split()}
    return row | {"family": family_of(result.op)}


def _finite(value: Any) -> Any:
    """JSON has no word for the others."""
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _setting_flags(environment: Mapping[str, Any]) -> list[str]:
    """Those that replay a call as these results were."""
    flags = []
    for name, default in (("device", None), ("dtype", None), ("threads", 1), ("seed", 0)):
        if environment.get(name) not in (None, default):
            flags += [f"--{name}", str(environment[name])]
    if reference := environment.get("check_against"):
        flags += ["--check-against", str(reference)]
    flags += [flag for name, value, flag in _SWITCHES if environment.get(name) is value]
    if environment.get("device") == "cuda":
        if environment.get("cache") == "warm":
            flags.append("--warm")
        if (timer := environment.get("timer")) not in (None, "auto"):
            flags += ["--timer", "events" if timer == "CUDA events" else str(timer)]
    return flags
