"""Attention: query [batch, heads, q_len, head_dim], key and value [batch, kv_heads, kv_len, ...]."""

from shapelog.ops.cost import Sizes, flops_rule, sizes_rule
from shapelog.signature import Signature

_KERNELS = ("flash_attention", "efficient_attention", "cudnn_attention", "flash_attention_for_cpu")
FORWARD = (*(f"_scaled_dot_product_{name}" for name in _KERNELS), "scaled_dot_product_attention")
BACKWARD = tuple(f"_scaled_dot_product_{name}_backward" for name in _KERNELS)


@sizes_rule(*FORWARD, *BACKWARD)
def attention_sizes(signature: Signature) -> Sizes:
    args = signature.arguments
    batch, heads, q_len, head_dim = args["query"].shape
    _, kv_heads, kv_len, _ = args["key"].shape
    return {
        "batch": batch,
        "heads": heads,
        "kv_heads": kv_heads,
        "q_len": q_len,
        "kv_len": kv_len,
        "head_dim": head_dim,
        "causal": args.get("is_causal"),
        "masked": (args.get("attn_mask") or args.get("attn_bias")) is not None,
        "dropout": args.get("dropout_p"),
    }


def _product_flops(signature: Signature) -> tuple[int, int]:
    """Of one product the size of query @ key, and of one the size of scores @ value.

    Like torch's counter, this does not halve the work of a causal call.
    """
    batch, heads, q_len, head_dim = signature.arguments["query"].shape
    _, _, kv_len, value_dim = signature.arguments["value"].shape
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
