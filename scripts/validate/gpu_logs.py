"""Hold simulated harvests against operator logs from real GPUs, such as tritonbench's.

    python -m scripts.validate.gpu_logs FOLDER [--differences]

Convolutions and matrix products must agree in shapes, strides, settings and counts. Each model is
harvested as those logs were: in fp16, at their batch size, with the output's sum as the loss. They
are from before fused attention, so each fused call stands for the products of its sizes.

Exits with 1 if under 99% of the calls agree.
"""

import argparse
import sys
import tempfile
from collections import Counter
from pathlib import Path

from scripts.common import calls_by_model, print_differences, shapelog
from shapelog.collect.harvest.models import harvest
from shapelog.collect.harvest.plan import plan_jobs
from shapelog.collect.job import CollectSettings
from shapelog.collect.suites import find_suite
from shapelog.collect.target import resolve_target
from shapelog.core.ops import family_of, named_sizes
from shapelog.core.signature import Signature, TensorSpec

REQUIRED = 0.99
SUFFIX = "_training"


def geometry(signature: Signature) -> tuple:
    """Leaves out what those logs do not hold: alignment and aliasing."""
    values = [value for _, value in signature.inputs]
    return signature.op, *(
        (v.shape, v.significant_strides) if isinstance(v, TensorSpec) else v for v in values
    )


def batch_size(calls: Counter) -> int:
    """That of the images that the first layer takes, or else of the tokens."""
    convolutions = [s for s in calls if s.op == "aten.convolution.default"]
    if convolutions:
        return max(named_sizes(signature)["batch"] for signature in convolutions)
    return max(s.arguments["indices"].shape[0] for s in calls if s.op == "aten.embedding.default")


def unfused(calls: Counter) -> Counter:
    """The sizes of the products in fused attention: two forward and four backward."""
    products: Counter = Counter()
    for signature, count in calls.items():
        if family_of(signature.op) == "sdpa":
            s = named_sizes(signature)
            sizes = s["batch"] * s["heads"], *sorted((s["q_len"], s["kv_len"], s["head_dim"]))
            products[sizes] += count * (4 if "backward" in signature.op else 2)
    return products


def comparable(calls: Counter, attention: Counter) -> Counter:
    found: Counter = Counter()
    for signature, count in calls.items():
        sizes = None
        if signature.op == "aten.bmm.default":
            s = named_sizes(signature)
            sizes = s["batch"], *sorted((s["m"], s["n"], s["k"]))
        if family_of(signature.op) in ("gemm", "conv"):
            found[sizes if sizes in attention else geometry(signature)] += count
    return found


def harvest_like_them(batch_sizes: dict[str, int], folder: Path) -> None:
    """Their loss is the output's sum, for which the command line has no flag."""
    suite, jobs = find_suite("builtin"), []
    for model, batch in batch_sizes.items():
        jobs += plan_jobs(suite, model, "train", "fp16", str(batch), summed_loss=True)
    for status in harvest(jobs, resolve_target("sim"), CollectSettings(folder=folder)):
        if status.status != "ok":
            sys.exit(f"{status.model} {status.status}: {status.fail_reason}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--differences", action="store_true", help="print the calls that differ")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        imported, harvested = Path(scratch, "real"), Path(scratch, "simulated")
        shapelog("import", args.folder, "--logs", imported)
        known = {row["model"] for row in shapelog("models", "--suite", "builtin")}
        real = {
            name.removesuffix(SUFFIX): calls for name, calls in calls_by_model(imported).items()
        }
        models = sorted(known & set(real))
        harvest_like_them({model: batch_size(real[model]) for model in models}, harvested)
        ours = calls_by_model(harvested)
    agreeing = total = fused = 0
    for model in models:
        attention = unfused(ours[model])
        sides = {
            "real": comparable(real[model], attention),
            "simulated": comparable(ours[model], attention) + attention,
        }
        both = (sides["real"] & sides["simulated"]).total()
        most = max(calls.total() for calls in sides.values())
        agreeing += both
        total += most
        fused += attention.total()
        print(f"{model:28} {both:5} of {most:5} calls agree")
        if args.differences:
            print_differences(sides)
    print(f"{agreeing} of {total} calls ({agreeing / total:.2%}) over {len(ours)} models agree")
    print(f"{fused} of them are attention's, compared by sizes alone")
    return int(agreeing / total < REQUIRED)


if __name__ == "__main__":
    sys.exit(main())
