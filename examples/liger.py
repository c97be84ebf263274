"""Thin adapters for Liger's kernels, which `pip install liger-kernel` provides.

shapelog replay fused.rms_norm --logs reference --models llama3_8b --phase forward,backward \
    --check-only --overwrites grad --impl examples/liger.py:rms_norm

Each adapter's docstring gives its pattern, and the inputs that Liger overwrites.
"""

from liger_kernel.transformers import functional as liger


def rms_norm(x, weight, eps):
    """fused.rms_norm --overwrites grad"""
    return liger.liger_rms_norm(x, weight, eps)


def rope(x, cos, sin):
    """fused.rope --overwrites x,grad"""
    key = x[:, :1].detach().clone()  # Liger rotates a query and a key in one launch
    return liger.liger_rope(x, key, cos[:, 0], sin[:, 0])[0]


def swiglu(gate, up):
    """fused.glu --overwrites gate,up"""
    return liger.liger_swiglu(gate, up)


def cross_entropy(logits, target, **options):
    """fused.cross_entropy --overwrites logits"""
    return liger.liger_cross_entropy(logits, target, **options).float()


def linear_cross_entropy(x, weight, target, **options):
    """fused.linear_cross_entropy"""
    return liger.liger_fused_linear_cross_entropy(x, weight, target, **options)
