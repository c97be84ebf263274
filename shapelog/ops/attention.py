"""Attention: query [batch, heads, q_len, head_dim]; key, value [batch, kv_heads, kv_len, ...]."""

from shapelog.ops.cost import Sizes, flops_rule, sizes_rule
from shapelog.signature import Signature

_KERNELS = ("flash_attention", "efficient_attention", "cudnn_attention", "flash_attention_for_cpu")
_INNER = ("_flash_attention", "_efficient_attention")  # these put the length before the heads
FORWARD = (
    "scaled_dot_product_attention",
    *(f"_scaled_dot_product_{name}" for name in _KERNELS),
    *(f"{name}_forward" for name in _INNER),
)
BACKWARD = (
    *(f"_scaled_dot_product_{name}_backward" for name in _KERNELS),
    *(f"{name}_backward" for name in _INNER),
)


def is_sequence_first(op: str) -> bool:
    return op.removeprefix("aten.").startswith(_INNER)


def _shape(signature: Signature, name: str) -> tuple[int, int, int, int]:
    batch, heads, length, size = signature.arguments[name].shape
    swapped = is_sequence_first(signature.op)
    return (batch, length, heads, size) if swapped else (batch, heads, length, size)


@sizes_rule(*FORWARD, *BACKWARD)
def attention_sizes(signature: Signature) -> Sizes:
    args = signature.arguments
    batch, heads, q_len, head_dim = _shape(signature, "query")
    _, kv_heads, kv_len, _ = _shape(signature, "key")
    return {
        "batch": batch,
        "heads": heads,
        "kv_heads": kv_heads,
        "q_len": q_len,
        "kv_len": kv_len,
        "head_dim": head_dim,
        "causal": bool(args.get("is_causal") or args.get("custom_mask_type")),
        "masked": any(map(args.get, ("attn_mask", "attn_bias", "bias"))),
        "dropout": args.get("dropout_p"),
    }


def _product_flops(signature: Signature) -> tuple[int, int]:
    """Of one product the size of query @ key, and of one the size of scores @ value.

    Like torch's counter, this does not halve the work of a causal call.
    """
    batch, heads, q_len, head_dim = _shape(signature, "query")
    _, _, kv_len, value_dim = _shape(signature, "value")
    scores = batch * heads * q_len * kv_len
    return 2 * scores * head_dim, 2 * scores * value_dim


@flops_rule(*FORWARD)
def attention_flops(signature: Signature) -> int:
    return sum(_product_flops(signature))


@flops_rule(*BACKWARD)
def attention_backward_flops(signature: Signature) -> int:
    """The scores again and the gradients of query and key; those of the scores and value."""
    like_scores, like_output = _product_flops(signature)
    return 3 * like_scores + 2 * like_output
