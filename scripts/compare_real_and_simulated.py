"""On a machine with a GPU: harvest models for real and simulated, and print the differences.

    python scripts/compare_real_and_simulated.py [--models resnet50,hf_Bert] [--card a100]

Exits with 1 if their convolutions, matrix products or attention calls differ.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from common import calls_by_model, print_differences, shapelog

from shapelog.ops import family_of
from shapelog.simulate.runtime import CARDS
from shapelog.workers.gpus import visible_gpus


def main() -> int:
    gpus = " ".join(visible_gpus().values()).lower()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", default="resnet50,hf_Bert,hf_Bart,hf_GPT2")
    parser.add_argument(
        "--card", choices=[*CARDS, "cpu"], default=next((c for c in CARDS if c in gpus), "a100")
    )
    parser.add_argument("--flags", default="", help="more flags for harvest")
    args = parser.parse_args()
    devices = {"real": "cpu" if args.card == "cpu" else "cuda", "simulated": f"sim:{args.card}"}
    logs = {}
    with tempfile.TemporaryDirectory() as scratch:
        for name, device in devices.items():
            flags = "--models", args.models, "--device", device, *args.flags.split()
            for run in shapelog("harvest", *flags, "--logs", Path(scratch, name)):
                if run["status"] != "ok":
                    print(f"{name} {run['model']} {run['mode']}: {run['fail_reason']}")
            logs[name] = calls_by_model(Path(scratch, name))
    heavy = 0
    for model in sorted({*logs["real"], *logs["simulated"]}):
        real, simulated = logs["real"][model], logs["simulated"][model]
        print(f"{model}: {(real & simulated).total()} of {real.total()} real calls were simulated")
        print_differences({"real": real, "simulated": simulated}, most=20)
        differing = (real - simulated) + (simulated - real)
        heavy += sum(family_of(signature.op) in ("gemm", "conv", "sdpa") for signature in differing)
    print(f"{heavy} convolution, matrix-product and attention signatures differ")
    return int(heavy > 0)


if __name__ == "__main__":
    sys.exit(main())
