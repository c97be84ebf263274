"""On a machine with a GPU: harvest models for real and simulated, and print the differences.

    python -m scripts.validate.real_and_simulated [--models resnet50,hf_Bert] [--card a100]

Exits with 1 if a run fails, if their convolutions, products, attention calls or Inductor's kernels
differ, or if their peak memory differs by more than a tenth.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from scripts.common import calls_by_model, print_differences, shapelog
from shapelog.core.cards import CARDS, card_named
from shapelog.core.ops import family_of
from shapelog.process.workers.gpus import visible_gpus

_HEAVY = "gemm", "conv", "sdpa", "inductor"
PEAK_WITHIN = 0.1  # cuDNN's workspaces are not simulated


def simulated_card(gpu: str | None) -> str | None:
    """The card itself, or else another build of its chip."""
    if (card := card_named(gpu)) is None:
        return None
    alike = [key for key, other in CARDS.items() if other.sm == card.sm]
    return next((key for key in alike if CARDS[key] == card), alike[0])


def compare_peaks(real: list[dict], simulated: list[dict]) -> int:
    """Gives how many runs differ too much."""
    peaks = {(run["model"], run["mode"]): run["gpu_peak_bytes"] for run in simulated}
    misses = 0
    for run in real:
        if run["gpu_peak_bytes"] and (peak := peaks.get((run["model"], run["mode"]))):
            ratio = peak / run["gpu_peak_bytes"]
            size = f"{run['gpu_peak_bytes'] / 2**30:.2f} GiB"
            print(f"{run['model']} {run['mode']}: real peak {size}, simulated {ratio:.3f} of that")
            misses += abs(ratio - 1) > PEAK_WITHIN
    return misses


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", default="resnet50,hf_Bert,hf_Bart,hf_GPT2")
    parser.add_argument("--card", choices=[*CARDS, "cpu"], help="by default, this machine's")
    parser.add_argument("--flags", default="", help="more flags for harvest")
    args = parser.parse_args()
    gpu = next(iter(visible_gpus().values()), None)
    if (card := args.card or simulated_card(gpu)) is None:
        parser.error(f"no simulated card is known to match {gpu or 'this machine'}; give --card")
    devices = {"real": "cpu" if card == "cpu" else "cuda", "simulated": f"sim:{card}"}
    logs, runs, failures = {}, {}, 0
    with tempfile.TemporaryDirectory() as scratch:
        for name, device in devices.items():
            flags = "--models", args.models, "--device", device, *args.flags.split()
            runs[name] = shapelog("harvest", *flags, "--logs", Path(scratch, name))
            for run in runs[name]:
                if run["status"] != "ok":
                    print(f"{name} {run['model']} {run['mode']}: {run['fail_reason']}")
                    failures += run["status"] == "failed"
            logs[name] = calls_by_model(Path(scratch, name))
    heavy = 0
    for model in sorted({*logs["real"], *logs["simulated"]}):
        real, simulated = logs["real"][model], logs["simulated"][model]
        print(f"{model}: {(real & simulated).total()} of {real.total()} real calls were simulated")
        print_differences({"real": real, "simulated": simulated}, most=20)
        differing = (real - simulated) + (simulated - real)
        heavy += sum(family_of(signature.op) in _HEAVY for signature in differing)
    print(f"{heavy} signatures of convolutions, products, attention and Inductor's kernels differ")
    return int(failures + heavy + compare_peaks(runs["real"], runs["simulated"]) > 0)


if __name__ == "__main__":
    sys.exit(main())
