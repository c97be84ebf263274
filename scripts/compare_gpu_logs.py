"""Hold simulated harvests against operator logs from real GPUs, such as tritonbench's.

    python scripts/compare_gpu_logs.py FOLDER [--differences]

Convolutions and matrix products must agree in shapes, strides, settings and counts. Three things
about those logs are allowed for, to compare like with like:

- They are in fp16, at batch sizes of their own. Each model is harvested likewise.
- They are from before fused attention. Each fused call stands for the products of its sizes.
- Their loss is the output's sum, whose gradient is one broadcast number where a real loss has a
  dense one. In the last layer's two backward products, that operand's strides are not compared.

Exits with 1 if under 99% of the calls agree.
"""

import argparse
import sys
import tempfile
from collections import Counter, defaultdict
from pathlib import Path

from common import calls_by_model, print_differences, shapelog

from shapelog.ops import family_of, named_sizes
from shapelog.signature import Signature, TensorSpec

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
        s = named_sizes(signature)
        sizes = signature.op == "aten.bmm.default" and (
            s["batch"],
            *sorted((s["m"], s["n"], s["k"])),
        )
        if family_of(signature.op) in ("gemm", "conv"):
            found[sizes if sizes in attention else geometry(signature)] += count
    return found


def differing_by_loss(real: Counter, simulated: Counter) -> int:
    """How many unmatched calls match but for the strides of a gradient that a sum broadcast."""

    def without_those_strides(call: tuple) -> tuple:
        return call[0], call[1][0], *call[2:]

    def products(calls: Counter) -> list[tuple]:
        return [call for call in calls.elements() if call[0] == "aten.mm.default"]

    broadcast = [call for call in products(real - simulated) if not any(call[1][1])]
    sides = broadcast, products(simulated - real)
    first, second = (Counter(map(without_those_strides, side)) for side in sides)
    return (first & second).total()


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
        by_batch = defaultdict(list)
        for model in sorted(known & set(real)):
            by_batch[batch_size(real[model])].append(model)
        for batch, models in by_batch.items():
            flags = "--suite", "builtin", "--mode", "train", "--device", "sim", "--dtype", "fp16"
            shapelog(
                "harvest",
                "--models",
                ",".join(models),
                "--batch-size",
                batch,
                *flags,
                "--logs",
                harvested,
            )
        ours = calls_by_model(harvested)
    agreeing = total = fused = by_loss = 0
    for model in sorted(known & set(real)):
        attention = unfused(ours[model])
        sides = {
            "real": comparable(real[model], attention),
            "simulated": comparable(ours[model], attention) + attention,
        }
        both, most = (
            (sides["real"] & sides["simulated"]).total(),
            max(c.total() for c in sides.values()),
        )
        loss = differing_by_loss(**sides)
        agreeing, total = agreeing + both + loss, total + most
        fused, by_loss = fused + attention.total(), by_loss + loss
        print(f"{model:28} {both + loss:5} of {most:5} calls agree")
        if args.differences:
            print_differences(sides)
    print(f"{agreeing} of {total} calls ({agreeing / total:.2%}) over {len(ours)} models agree")
    print(f"{fused} of them are attention's, compared by sizes alone")
    print(
        f"{by_loss} differ in the strides of the loss's gradient; without allowing for that, ",
        end="",
    )
    print(f"{(agreeing - by_loss) / total:.2%} agree")
    return int(agreeing / total < REQUIRED)


if __name__ == "__main__":
    sys.exit(main())
