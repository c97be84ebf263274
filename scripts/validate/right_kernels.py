"""Whether `replay` refuses any right kernel, over a spread of the reference logs' calls.

    python -m scripts.validate.right_kernels [--per-op 2] [--seed 0]

The right kernels are the op in fp64, torch's decomposition of it, and attention's math backend.
Each call is tried in its logged dtype, fp16 or fp32. A kernel that cannot run a call is left out.
"""

import argparse
import functools
import random
import sys
import warnings
from collections import Counter, defaultdict
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table

from shapelog._util.trees import leaves, map_leaves
from shapelog.bench.replay.impls import ATEN, Impl, parse_impl
from shapelog.bench.replay.outcomes import Status
from shapelog.bench.replay.pool import InProcessPool
from shapelog.bench.replay.settings import Settings
from shapelog.bench.replay.trial import Trial
from shapelog.core.ops import count_flops, family_of
from shapelog.core.signature import Signature
from shapelog.query.select import Selection, select
from shapelog.rebuild.resolve import find_op
from shapelog.rebuild.retarget import retarget
from shapelog.store.places import reference_folder

MOST_BYTES, MOST_FLOPS = 2e6, 5e7


def in_fp64(op: Any, *args: Any, **kwargs: Any) -> Any:
    inputs = leaves(Tensor, [args, kwargs])
    wide = {
        id(t): t.to(torch.float64 if t.is_floating_point() else t.dtype, copy=True) for t in inputs
    }
    forms = op(*map_leaves(Tensor, torch.clone, args), **map_leaves(Tensor, torch.clone, kwargs))
    arguments = map_leaves(Tensor, lambda tensor: wide[id(tensor)], [args, kwargs])
    args, kwargs = map_leaves(
        torch.dtype, lambda d: torch.float64 if d.is_floating_point else d, arguments
    )
    result = op(*args, **kwargs)
    for tensor in inputs:
        if not torch.equal(wide[id(tensor)].to(tensor.dtype), tensor):
            tensor.copy_(wide[id(tensor)])
    if isinstance(result, tuple | list):
        pairs = zip(result, forms, strict=True)
        return [out.to(form.dtype) if torch.is_tensor(form) else form for out, form in pairs]
    return result.to(forms.dtype) if isinstance(result, Tensor) else result


def right_kernels(op: Any) -> list[Impl]:
    if family_of(str(op)) == "sdpa":
        return [parse_impl("sdpa:math")]
    if torch.Tag.nondeterministic_seeded in op.tags:
        return [Impl("itself", "user", op)]
    kernels = [Impl("fp64", "user", functools.partial(in_fp64, op))]
    if op in decomposition_table:
        kernels.append(Impl("decomposition", "user", decomposition_table[op]))
    return kernels


def small_calls() -> dict[str, list[Signature]]:
    by_op = defaultdict(list)
    for call in select(reference_folder(), Selection()).call_stats():
        signature = call.signature
        is_small = signature.footprint < MOST_BYTES and (count_flops(signature) or 0) < MOST_FLOPS
        if is_small and call.family not in ("view", "factory"):
            by_op[signature.op].append(signature)
    return by_op


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--per-op", type=int, default=2, help="Try this many calls of each op.")
    parser.add_argument("--seed", type=int, default=0, help="It picks the calls and their values.")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    settings = Settings(device="cpu", in_process=True, check_only=True, seed=args.seed)
    chance, counts = random.Random(args.seed), Counter()
    for name, signatures in small_calls().items():
        if (op := find_op(name)) is None:
            continue
        impls = [ATEN, *right_kernels(op)]
        with InProcessPool(impls, settings) as pool:
            for logged in chance.sample(signatures, min(args.per_op, len(signatures))):
                signature = retarget(logged, None, chance.choice([None, None, "f16", "f32"]))
                trial = Trial(pool, signature, comparisons=1, estimate=0)
                trial.run(sampling=0, longest_call=60)
                for impl, found in zip(impls[1:], trial.measurements[1:], strict=True):
                    is_ok = found.status is Status.OK
                    counts[f"checked {found.checked}" if is_ok else found.status] += 1
                    if found.status in (Status.WRONG, Status.FAILED):
                        where = f"{impl.name} of {signature!r:.160}"
                        print(f"{found.status}: {where}: {found.reason}", flush=True)
    print(", ".join(f"{count} {outcome}" for outcome, count in counts.most_common()))
    sys.exit(counts[Status.WRONG] > 0)


if __name__ == "__main__":
    main()
