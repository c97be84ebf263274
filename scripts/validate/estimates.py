"""Compares the shipped estimator with measurements of real GPUs that its fit never saw.

    python -m scripts.validate.estimates GPU_TIMES [--quick] [--cache DIR]

An error is |estimate / measured - 1|, shown as its median and 90th percentile. The exit status is 1
if a figure misses its target. Lines without a target are for information.
"""

import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from scripts.fit import constants as fit_estimates
from scripts.fit import gpu_times, kernel_times, timm_steps
from scripts.fit.gpu_times import GEFORCE_CARDS, TABLE_CARDS, Measured
from scripts.fit.solving import argument_parser
from shapelog.costmodel.constants import interval, shipped

_TARGET_CARDS = ("a100", "h100", "h200", "b200")
_GEMM_TARGET = _TIMM_TARGET = (8, 22)
_ATTENTION_TARGET = (12, 35)
_LEAST_MODELS = 40
_COVER = 0.9

misses = []


def report(name: str, ours: str, roofline: str = "", target: str = "", met: bool = True) -> None:
    verdict = ("ok" if met else "MISSED") if target else ""
    print(f"{name:52}{ours:>12}{roofline:>12}{target:>12}  {verdict}".rstrip(), flush=True)
    if not met:
        misses.append(name)


def report_errors(name: str, parts: Sequence[Measured], target: tuple | None = None) -> None:
    def errors(estimate) -> np.ndarray:
        ratios = np.concatenate([estimate(part) / part.us for part in parts])
        return 100 * np.quantile(abs(ratios - 1), (0.5, 0.9))

    ours, roofline = errors(Measured.estimate_us), errors(Measured.roofline_us)
    report(
        f"{name} (n={sum(len(part.us) for part in parts):,})",
        "{:.1f}/{:.1f}".format(*ours),
        "{:.0f}/{:.0f}".format(*roofline),
        "{}/{}".format(*target) if target else "",
        met=target is None or bool((ours <= target).all()),
    )


def check_tables(folder: Path, quick: bool) -> None:
    cards = _TARGET_CARDS if quick else TABLE_CARDS
    kinds = [
        ("bf16 GEMM", gpu_times.gemms, "bf16", _GEMM_TARGET),
        ("attention prefill", gpu_times.attention, ["prefill"], _ATTENTION_TARGET),
        ("attention decode", gpu_times.attention, ["decode"], _ATTENTION_TARGET),
    ]
    for name, read, kind, target in kinds:
        parts = {card: read(folder, card, kind, True, 400 if quick else 1500) for card in cards}
        report_errors(f"{name}, A100 to B200", [parts[card] for card in _TARGET_CARDS], target)
        for card, part in parts.items():
            report_errors(f"  on {card}", [part])
    if not quick:
        fp8 = [gpu_times.gemms(folder, card, "fp8", True, 500) for card in _TARGET_CARDS[1:]]
        report_errors("fp8 GEMM, H100 to B200", fp8)


def check_kernels(folder: Path) -> None:
    kinds = kernel_times.COLLECTIVES
    large = [
        kernel_times.collectives(folder, c, k, True, 2**20) for c in TABLE_CARDS for k in kinds
    ]
    report_errors("collectives of 1 MiB or more", large, (10, 30))
    for backward, direction in enumerate(("forward", "backward")):
        for backend in ("flash", "cudnn"):
            parts = kernel_times.attention(folder, backend, bool(backward), held_out=True)
            report_errors(f"torch's {backend} attention, {direction}", parts, (12, 30))
    norms = [kernel_times.norms(folder, backward, held_out=True) for backward in (False, True)]
    report_errors("torch's fused norms, both passes", norms, (15, 35))
    for fp8, cards in enumerate((_TARGET_CARDS, _TARGET_CARDS[1:])):
        layers = [kernel_times.experts(folder, card, bool(fp8), True, 200) for card in cards]
        report_errors(f"expert layers in {'fp8' if fp8 else 'bf16'}", layers)


def check_compiled(folder: Path, cache: Path) -> None:
    gpu_times.log_timm_steps(folder, cache, "compiled")
    for held_out, name in ((True, "held out"), (None, "all")):
        parts = [gpu_times.timm(folder, cache, c, "compiled", held_out) for c in GEFORCE_CARDS]
        models = len({model for part in parts for model in part.names})
        report_errors(f"compiled timm, {name}: {models} models", parts, (12, 30))
        report_intervals("  steps", parts, training=False, gated=False)
    for name, wanted in {
        "KernelBench, sampled, eager": lambda p: p.is_sampled and not p.is_compiled,
        "KernelBench, sampled, compiled": lambda p: p.is_compiled,
        "KernelBench, held-out convolutions": lambda p: p.held_out and not p.is_sampled,
    }.items():
        if problems := gpu_times.kernelbench(folder, cache, wanted):
            report_errors(name, [problems])


def report_intervals(name: str, parts: Sequence[Measured], training: bool, gated: bool) -> None:
    inside, widths = [], []
    for part in parts:
        low, high = interval(part.card, training)
        ratios = part.us / part.estimate_us()
        inside += list((low <= ratios) & (ratios <= high))
        widths += [high / low] * len(ratios)
    held, width = np.mean(inside), np.median(widths)
    report(
        f"{name} inside their intervals",
        f"{held:.0%}",
        "",
        gated * ">=80%",
        held >= 0.8 or not gated,
    )
    report("  median high / low", f"{width:.2f}", "", gated * "<=1.6", width <= 1.6 or not gated)


def check_timm(folder: Path, cache: Path) -> None:
    gpu_times.log_timm_steps(folder, cache, "eval", "train")
    parts = [gpu_times.timm(folder, cache, card, "eval", held_out=True) for card in GEFORCE_CARDS]
    for card, part in zip(GEFORCE_CARDS, parts, strict=True):
        report_errors(f"timm inference on {card}", [part], _TIMM_TARGET)
        models = len(set(part.names))
        report("  models", str(models), "", f">={_LEAST_MODELS}", models >= _LEAST_MODELS)
        ratios = part.estimate_us() / part.us
        worst = np.argsort(-abs(np.log(ratios)))[:4]
        print("  worst:", ", ".join(f"{part.names[i]} {ratios[i]:.2f}x" for i in worst))
    report_intervals("held-out inference steps", parts, training=False, gated=True)
    for mode in ("eval", "train"):
        part = gpu_times.timm(folder, cache, "rtx3090", mode, held_out=None)
        report_errors(f"timm {mode} on an RTX 3090, by its datasheet", [part])
        report_intervals("  steps", [part], training=mode == "train", gated=False)
    steps = timm_steps.published_steps(folder)
    for model, reason in sorted(
        {s.model: s.excuse(cache).read_text() for s in steps if s.excuse(cache).exists()}.items()
    ):
        print(f"  left out {model}: {reason[:70]}")


def covered_share(estimates: np.ndarray, measured: np.ndarray) -> float:
    """The measured share of the rows that `--cover` would choose by these estimates."""
    order = np.argsort(-estimates)
    needed = 1 + np.searchsorted(np.cumsum(estimates[order]), _COVER * estimates.sum())
    return measured[order[:needed]].sum() / measured.sum()


def check_traces(folder: Path, cache: Path) -> None:
    """The B200 trace is mostly vLLM's own ops, for which shapelog has no rule."""
    for name, trace in gpu_times.traces(folder, cache).items():
        both = trace.estimate_us(), trace.roofline_us()
        errors = [estimates.sum() / trace.us.sum() - 1 for estimates in both]
        shares = [covered_share(estimates, trace.us) for estimates in both]
        fitted = name.startswith("h100")
        report(
            f"{name}: total, {'in the fit' if fitted else 'in no fit'}",
            *(f"{error:+.0%}" for error in errors),
            target=fitted * "within 25%",
            met=abs(errors[0]) <= 0.25 or not fitted,
        )
        report(
            f"  measured time that --cover {_COVER} picks",
            *(f"{share:.0%}" for share in shares),
            target=fitted * ">=85%",
            met=shares[0] >= 0.85 or not fitted,
        )


def check_left_out_traces(folder: Path, cache: Path) -> None:
    models, traces = fit_estimates.fitted_part(folder, cache)
    for name, estimates in fit_estimates.left_out_traces(
        shipped()["cards"], models, traces
    ).items():
        error = estimates.sum() / traces[name].us.sum() - 1
        report(f"{name}: total, left out", f"{error:+.0%}", "", "within 35%", abs(error) <= 0.35)


def main() -> None:
    parser = argument_parser(__doc__)
    quick_help = "Check fewer single calls and the traces, with no timm model and no new fit."
    parser.add_argument("--quick", action="store_true", help=quick_help)
    arguments = parser.parse_args()
    print(f"{'':52}{'shapelog':>12}{'datasheet':>12}{'target':>12}")
    check_tables(arguments.folder, arguments.quick)
    check_kernels(arguments.folder)
    check_traces(arguments.folder, arguments.cache)
    if not arguments.quick:
        check_compiled(arguments.folder, arguments.cache)
        check_timm(arguments.folder, arguments.cache)
        check_left_out_traces(arguments.folder, arguments.cache)
    if misses:
        sys.exit(f"missed: {'; '.join(name.strip() for name in misses)}")


if __name__ == "__main__":
    main()
