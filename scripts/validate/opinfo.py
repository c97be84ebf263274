"""Record every float32 CPU sample of PyTorch's OpInfo database, then rebuild and run each call.

    python -m scripts.validate.opinfo [--share 0.05] [--seed 0] [--no-values]

Exits with 1 if more than 0.2% of the signatures do not run.
"""

import argparse
import contextlib
import math
import random
import sys
import warnings
from collections import Counter

import torch

from shapelog.capture.recorder import Recorder
from shapelog.capture.recorder.summary import readable
from shapelog.core.signature import Signature
from shapelog.rebuild.verify import Bounds, verify

ALLOWED = 0.002


def record_samples(share: float, seed: int, values: bool) -> list[Signature]:
    from torch.testing._internal.common_methods_invocations import op_db

    operators = [op for op in op_db if torch.float32 in op.supported_dtypes("cpu")]
    chosen = random.Random(seed).sample(operators, math.ceil(share * len(operators)))
    recorder = Recorder(lambda op: op.startswith("aten."), readable if values else None)
    torch.manual_seed(seed)
    for operator in chosen:
        for sample in operator.sample_inputs("cpu", torch.float32):
            # Some samples are meant to raise; the calls before that are still recorded.
            with contextlib.suppress(Exception), recorder:
                operator(sample.input, *sample.args, **sample.kwargs)
    print(f"{len(chosen)} of {len(operators)} operators")
    return list({entry.signature: None for entry in recorder.entries()})


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--share", type=float, default=1, help="of the operators")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--no-values", action="store_true", help="rely on rules, not summaries")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    signatures = record_samples(args.share, args.seed, not args.no_values)
    bounds = Bounds(max_bytes=math.inf, max_flops=math.inf, timeout=60)
    misses = [v for v in verify(signatures, "cpu", bounds) if v.status != "ran"]
    examples = {(v.op, v.status): v.reason for v in misses}
    for (op, status), count in Counter((v.op, v.status) for v in misses).most_common():
        print(f"{count:5} {op} {status}: {examples[op, status]}")
    share = len(misses) / len(signatures)
    print(
        f"{len(signatures) - len(misses)} of {len(signatures)} signatures ran; {share:.3%} did not"
    )
    return int(share > ALLOWED)


if __name__ == "__main__":
    sys.exit(main())
