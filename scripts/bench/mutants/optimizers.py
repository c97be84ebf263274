"""Updates in place, most of which are far smaller than what they update."""

import torch

from scripts.bench.mutants.subject import (
    BOUNDS,
    FORMULA,
    INDEXING,
    PRECISION,
    RIGHT,
    Subject,
    recorded,
    widened,
)

aten = torch.ops.aten


def _parameters(dtype, small):
    """Those of one of GPT-2's attention projections and a layer norm."""
    shapes = (8 if small else 768, 768), (768,), (768,), (5,)
    return [torch.ones(shape, dtype=dtype) for shape in shapes]


def adamw_call(dtype, small):
    lists = [_parameters(dtype, small) for _ in range(4)]
    steps = [torch.ones(()) for _ in lists[0]]
    options = {"lr": 1e-3, "beta1": 0.9, "beta2": 0.999, "weight_decay": 0.1, "eps": 1e-8}
    flags = {"amsgrad": False, "maximize": False}
    return recorded(aten._fused_adamw_.default, *lists, [], steps, **options, **flags)


def adamw(variant, params, grads, means, squares, maxima, steps, **options):
    lr, beta1, beta2, decay, eps = (
        options[k] for k in ("lr", "beta1", "beta2", "weight_decay", "eps")
    )
    if variant == "takes fp32 scalars":
        beta1, beta2 = torch.tensor([beta1, beta2]).tolist()
    groups = list(zip(params, grads, means, squares, steps, strict=True))
    for *stored, step in groups[:-1] if variant == "skips the last tensor" else groups:
        p, g, m, v = stored if variant == "op by op" else widened(variant, *stored)
        t = float(step) + (variant == "counts one step ahead")
        if variant == "adds the decay to the gradient":
            g.add_(p, alpha=decay)
        elif variant != "omits the decay":
            p.mul_(1 - lr * decay)
        m.lerp_(g, 1 - beta1)
        v.mul_(beta2).addcmul_(g, g, value=1 - beta2)
        first, second = (
            (1, 1) if variant == "omits bias correction" else (1 - beta1**t, 1 - beta2**t)
        )
        divisor = (v / second).sqrt() + (0 if variant == "ignores eps" else eps)
        if variant == "adds eps under the root":
            divisor = (v / second + eps).sqrt()
        p.addcdiv_(m, divisor, value=(lr if variant == "climbs the gradient" else -lr) / first)
        if variant != "skips the parameters":
            stored[0].copy_(p)
        stored[2].copy_(m)
        if variant != "does not store the second moment":
            stored[3].copy_(v)


def addcmul_call(dtype, small):
    lists = [_parameters(dtype, small) for _ in range(3)]
    return recorded(aten._foreach_addcmul_.Scalar, *lists, 1 - 0.999)


def addcmul(variant, totals, lefts, rights, value):
    for total, left, right in zip(totals, lefts, rights, strict=True):
        if variant == "reads one list twice":
            right = left
        if variant == "op by op":
            total += value * left * right
            continue
        old, left, right = widened(variant, total, left, right)
        new = old + left * right * (2 * value if variant == "adds twice" else value)
        if variant == "skips the unaligned tail":
            new.view(-1)[new.numel() // 4 * 4 :] = old.view(-1)[new.numel() // 4 * 4 :]
        if variant != "does nothing":
            total.copy_(new)


SUBJECTS = (
    Subject(
        "adamw",
        adamw_call,
        adamw,
        {
            RIGHT: "plain, fp64, op by op, takes fp32 scalars",
            BOUNDS: "skips the last tensor",
            FORMULA: """skips the parameters, does not store the second moment, omits the decay,
                adds the decay to the gradient, omits bias correction, counts one step ahead,
                ignores eps, adds eps under the root, climbs the gradient""",
            PRECISION: "computes in bf16",
        },
    ),
    Subject(
        "foreach addcmul",
        addcmul_call,
        addcmul,
        {
            RIGHT: "plain, fp64, op by op",
            BOUNDS: "skips the unaligned tail",
            INDEXING: "reads one list twice",
            FORMULA: "does nothing, adds twice",
        },
    ),
)
