"""Check that the built-in models make the same heavy calls as their torchbench namesakes.

    python -m scripts.validate.suites BUILTIN_LOGS TORCHBENCH_LOGS

Harvest both with the same libraries. Counts may differ; signatures may not.
"""

import sys
from collections import Counter
from pathlib import Path

from scripts.common import calls_by_model, print_differences


def main(builtin: str, torchbench: str) -> int:
    same = []
    for mode in ("train", "eval"):
        ours, theirs = (
            calls_by_model(Path(logs), ops="gemm,conv,sdpa", mode=mode)
            for logs in (builtin, torchbench)
        )
        for model in sorted(ours):
            same.append(set(ours[model]) == set(theirs[model]))
            if not same[-1]:
                print(model, mode)
                print_differences(
                    {
                        "builtin": Counter(set(ours[model])),
                        "torchbench": Counter(set(theirs[model])),
                    }
                )
    print(f"{sum(same)} of {len(same)} runs have the same signatures")
    return int(not all(same))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if len(sys.argv) == 3 else __doc__)
