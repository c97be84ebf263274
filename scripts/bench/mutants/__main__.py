"""How many wrong kernels `replay` catches, and how many right ones it refuses.

    python -m scripts.bench.mutants [--small] [--only TEXT] [--verbose]

Each kernel in `mutants/` goes through a real trial, timing included, in bf16 and in fp32. Beside
that are the usual checks, on one call with normal inputs. It exits with 1 if under 98% of the wrong
kernels are caught, or a right one is refused.
"""

import argparse
import functools
import sys
import threading
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from scripts.bench.mutants import MUTANTS, RIGHT, Mutant
from shapelog._util.trees import leaves
from shapelog.bench.correctness.patches import Patches
from shapelog.bench.replay.impls import ATEN, Impl
from shapelog.bench.replay.outcomes import Measurement, Status
from shapelog.bench.replay.pool import InProcessPool
from shapelog.bench.replay.settings import Settings
from shapelog.bench.replay.trial import Trial
from shapelog.bench.replay.worker.registry import implement
from shapelog.core.signature import Signature
from shapelog.rebuild.call import rebuild

SETTINGS = Settings(device="cpu", in_process=True)
CHECKS = ("replay", "assert_close", "allclose 1e-2")
LEAST_CAUGHT = 0.98


@functools.cache
def signature_of(subject: Any, dtype: torch.dtype, small: bool) -> Signature:
    return subject.signature(dtype, small)


def replayed(signature: Signature, kernel: Callable) -> Measurement:
    with InProcessPool([ATEN, Impl("mutant", "user", kernel)], SETTINGS) as pool:
        trial = Trial(pool, signature, comparisons=1, estimate=0)
        trial.run(sampling=0, longest_call=60)
    baseline, found = trial.measurements
    for side in (baseline, found):
        if side.status in (Status.FAILED, Status.SKIPPED):  # no verdict on the kernel's results
            sys.exit(f"{signature!r} was {side.status}: {side.reason}\n{side.traceback or ''}")
    return found


def results_of(signature: Signature, impl: Impl) -> tuple[list[Tensor], list[Tensor]]:
    """What one call returns, and what it writes to in place."""
    call, patches, threads = rebuild(signature, "cpu"), Patches(), set(threading.enumerate())
    torch.manual_seed(1)
    result = implement(impl).bind(call, "cpu").run()
    for thread in set(threading.enumerate()) - threads:  # as such a test would synchronise
        thread.join()
    patches.undo()
    return leaves(Tensor, result), call.written()


@functools.lru_cache(maxsize=2)
def expected_of(signature: Signature) -> tuple[list[Tensor], list[Tensor]]:
    return results_of(signature, ATEN)


def usual_refusals(signature: Signature, kernel: Callable) -> tuple[bool, bool]:
    """Whether `assert_close` and `allclose` refuse it. Neither is let object to a dtype."""
    found = results_of(signature, Impl("mutant", "user", kernel))
    sides = zip(expected_of(signature), found, strict=True)
    pairs = [(a, b.to(a.dtype)) for side in sides for a, b in zip(*side, strict=False)]
    is_near = all(torch.allclose(b, a, rtol=1e-2, atol=1e-2) for a, b in pairs)
    try:
        for wanted, got in pairs:
            torch.testing.assert_close(got, wanted)
    except AssertionError:
        return True, not is_near
    return False, not is_near


def try_all(mutants: list[Mutant], small: bool, verbose: bool) -> dict[str, Counter]:
    """By kind, how many trials there were, and how many of them each check refused."""
    counts: dict[str, Counter] = defaultdict(Counter)
    for mutant in mutants:
        for dtype in mutant.dtypes:
            signature = signature_of(mutant.subject, dtype, small)
            found = replayed(signature, mutant.make())
            is_refused = found.status is Status.WRONG
            refusals = is_refused, *usual_refusals(signature, mutant.make())
            counts[mutant.kind].update({"trials": 1, **dict(zip(CHECKS, refusals, strict=True))})
            if is_refused == (mutant.kind == RIGHT):
                label = "REFUSED" if is_refused else "GOT THROUGH"
                print(f"{label}: {mutant}, {dtype} ({found.reason or found.checked})", flush=True)
            elif verbose:
                print(f"{mutant}, {dtype}: {found.reason or found.checked}", flush=True)
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="Use small sizes, not real ones.")
    parser.add_argument("--only", default="", help="Try only kernels with this in their name.")
    parser.add_argument("--verbose", action="store_true", help="Print every verdict.")
    args = parser.parse_args()
    torch.set_num_threads(1)
    mutants = [mutant for mutant in MUTANTS if args.only in f"{mutant.kind} {mutant}"]
    counts = try_all(mutants, args.small, args.verbose)
    right = counts.pop(RIGHT, Counter())
    wrong = sum(counts.values(), Counter())

    rights = sum(mutant.kind == RIGHT for mutant in mutants)
    print(f"\n{len(mutants) - rights} wrong kernels and {rights} right ones. Trials refused:")
    columns = ("trials", *CHECKS)
    print(f"{'':18}" + "".join(f"{name:>15}" for name in columns))
    for kind, count in {**counts, "all wrong": wrong, RIGHT: right}.items():
        print(f"{kind:18}" + "".join(f"{count[name]:>15}" for name in columns))
    sys.exit(bool(right["replay"]) or wrong["replay"] < LEAST_CAUGHT * wrong["trials"])


if __name__ == "__main__":
    main()
