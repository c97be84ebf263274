"""What both fits share: the solver, their command line, and the file that they write."""

import argparse
import json
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np

from shapelog.costmodel.constants import FILE

CACHE = Path(tempfile.gettempdir(), "shapelog-gpu-times")

# What is physically possible. Cards boost somewhat past the clock that their datasheet assumes.
_LEAST = dict.fromkeys(
    ("overlap", "throttling", "traffic", "misaligned_compute", "misaligned_memory"), 1
)
_MOST = {"compute": 1.1, "pointwise_compute": 1.1, "memory": 1, "last_wave": 1, "unpacked": 1}

_TYPICAL_ERROR = 0.07  # beyond this, an error counts less and less
_PRIOR_SPREAD = 0.6  # of a constant's logarithm about its start

# A constant that is fitted: the dictionary that holds it, and its name there.
Slot = tuple[dict[str, float], str]


def solve(
    slots: list[Slot], errors: Callable[[], np.ndarray], weights=1.0, steps=20, bounded=True
) -> None:
    """Levenberg-Marquardt on the constants' logarithms, with a loss that outliers sway little."""
    start = np.log([group[name] for group, name in slots])
    lowest = np.log([_LEAST.get(name, 1e-9) for _, name in slots])
    highest = np.log([_MOST.get(name, 1e9) if bounded else 1e9 for _, name in slots])

    def errors_at(point: np.ndarray) -> np.ndarray:
        for (group, name), value in zip(slots, np.exp(point), strict=True):
            group[name] = float(value)
        return errors() / _TYPICAL_ERROR

    def loss(point: np.ndarray, found: np.ndarray) -> float:
        prior = ((point - start) / _PRIOR_SPREAD) ** 2 / 2
        return (weights * np.sqrt(1 + found**2)).sum() + prior.sum()

    point, found, damping = start, errors_at(start), 1.0
    identity = np.eye(len(start))
    for _ in range(steps):
        slopes = np.stack([errors_at(point + 0.01 * axis) - found for axis in identity]) / 0.01
        weighted = slopes * (weights / np.sqrt(1 + found**2))
        gradient = weighted @ found + (point - start) / _PRIOR_SPREAD**2
        curvature = weighted @ slopes.T + identity / _PRIOR_SPREAD**2
        stuck = np.where(gradient > 0, point <= lowest, point >= highest)
        curvature += np.diag(stuck * 1e12)
        before = loss(point, found)
        for _ in range(8):
            trial = point - np.linalg.solve(curvature + damping * identity, gradient).clip(-1, 1)
            trial = trial.clip(lowest, highest)
            trial_found = errors_at(trial)
            if loss(trial, trial_found) < before:
                point, found, damping = trial, trial_found, damping / 4
                break
            damping *= 8
        if loss(point, found) > before * 0.9995:
            break
    errors_at(point)


def write(fit: dict) -> None:
    rounded = json.loads(json.dumps(fit), parse_float=lambda text: float(f"{float(text):.3g}"))
    FILE.write_text(json.dumps(rounded, indent=1) + "\n")
    print(f"wrote {FILE}")


def argument_parser(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description.partition("\n")[0])
    parser.add_argument("folder", type=Path, help="Read the measurements in this folder.")
    cache_help = "Keep the logs of timm's models and of the traces in this folder."
    parser.add_argument("--cache", type=Path, default=CACHE, help=cache_help)
    return parser
