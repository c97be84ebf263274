"""Flash attention in Triton, with its backward pass, causal masking and grouped heads.

shapelog replay sdpa --logs reference --models llama3_8b --check-only \
    --impl sdpa:examples/triton_attention.py:attention
"""

import torch
import triton
import triton.language as tl

TILE = 64


@triton.jit
def rows_of(matrix, head, rows, length, width: tl.constexpr):
    """The pointers and the mask of some rows of one head, in a contiguous tensor."""
    offsets = (head.to(tl.int64) * length + rows[:, None]) * width + tl.arange(0, width)[None, :]
    return matrix + offsets, rows[:, None] < length


@triton.jit
def load_rows(matrix, head, rows, length, width: tl.constexpr):
    pointers, inside = rows_of(matrix, head, rows, length, width)
    return tl.load(pointers, inside, other=0)


@triton.jit
def store_rows(matrix, head, rows, length, width: tl.constexpr, values):
    pointers, inside = rows_of(matrix, head, rows, length, width)
    tl.store(pointers, values, inside)


@triton.jit
def masked_scores(q, k, rows, columns, keys, scale, causal: tl.constexpr):
    visible = columns[None, :] < keys
    if causal:
        visible = visible & (columns[None, :] <= rows[:, None])
    return tl.where(visible, tl.dot(q, tl.trans(k)) * scale, -float("inf"))


@triton.jit
def forward_kernel(
    query, key, value, output, logsumexp, queries, keys, group, scale,
    causal: tl.constexpr, width: tl.constexpr, tile: tl.constexpr,
):  # fmt: skip
    head, rows = tl.program_id(0), tl.program_id(1) * tile + tl.arange(0, tile)
    q = load_rows(query, head, rows, queries, width)
    most, total = tl.full((tile,), -float("inf"), tl.float32), tl.zeros((tile,), tl.float32)
    result = tl.zeros((tile, width), tl.float32)
    for start in range(
        0, tl.minimum(keys, (tl.program_id(1) + 1) * tile) if causal else keys, tile
    ):
        columns = start + tl.arange(0, tile)
        k = load_rows(key, head // group, columns, keys, width)
        v = load_rows(value, head // group, columns, keys, width)
        scores = masked_scores(q, k, rows, columns, keys, scale, causal)
        new_most = tl.maximum(most, tl.max(scores, 1))
        weights, fade = tl.exp(scores - new_most[:, None]), tl.exp(most - new_most)
        result = tl.dot(weights.to(v.dtype), v, result * fade[:, None])
        most, total = new_most, total * fade + tl.sum(weights, 1)
    store_rows(output, head, rows, queries, width, result / total[:, None])
    tl.store(logsumexp + head.to(tl.int64) * queries + rows, most + tl.log(total), rows < queries)


@triton.jit
def backward_kernel(
    query, key, value, grad, logsumexp, delta, d_query, d_key, d_value, queries, keys, group, scale,
    causal: tl.constexpr, width: tl.constexpr, tile: tl.constexpr,
):  # fmt: skip
    """A program owns some keys of one head, and adds its part to the queries' gradient."""
    kv_head, columns = tl.program_id(0), tl.program_id(1) * tile + tl.arange(0, tile)
    k = load_rows(key, kv_head, columns, keys, width)
    v = load_rows(value, kv_head, columns, keys, width)
    d_k, d_v = tl.zeros((tile, width), tl.float32), tl.zeros((tile, width), tl.float32)
    for head in range(kv_head * group, (kv_head + 1) * group):
        for start in range(tl.program_id(1) * tile if causal else 0, queries, tile):
            rows = start + tl.arange(0, tile)
            q = load_rows(query, head, rows, queries, width)
            d_out = load_rows(grad, head, rows, queries, width)
            places, inside = head.to(tl.int64) * queries + rows, rows < queries
            scores = masked_scores(q, k, rows, columns, keys, scale, causal)
            weights = tl.exp(scores - tl.load(logsumexp + places, inside, float("inf"))[:, None])
            d_weights = tl.dot(d_out, tl.trans(v)) - tl.load(delta + places, inside, 0)[:, None]
            d_scores = (weights * d_weights * scale).to(q.dtype)
            d_v = tl.dot(tl.trans(weights.to(q.dtype)), d_out, d_v)
            d_k = tl.dot(tl.trans(d_scores), q, d_k)
            pointers, mask = rows_of(d_query, head, rows, queries, width)
            tl.atomic_add(pointers, tl.dot(d_scores, k), mask)
    store_rows(d_key, kv_head, columns, keys, width, d_k)
    store_rows(d_value, kv_head, columns, keys, width, d_v)


class Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx, query, key, value, causal, scale):
        query, key, value = query.contiguous(), key.contiguous(), value.contiguous()
        (batch, heads, queries, width), keys = query.shape, key.size(2)
        output = torch.empty_like(query)
        logsumexp = query.new_empty(batch, heads, queries, dtype=torch.float32)
        ctx.sizes = queries, keys, heads // key.size(1), scale, causal, width, TILE
        grid = batch * heads, triton.cdiv(queries, TILE)
        forward_kernel[grid](query, key, value, output, logsumexp, *ctx.sizes, num_stages=2)
        ctx.save_for_backward(query, key, value, output, logsumexp)
        return output

    @staticmethod
    def backward(ctx, grad):
        query, key, value, output, logsumexp = ctx.saved_tensors
        grad = grad.contiguous()
        delta = (grad.float() * output.float()).sum(-1)
        d_query = torch.zeros_like(query, dtype=torch.float32)
        d_key, d_value = torch.empty_like(key), torch.empty_like(value)
        grid = key.size(0) * key.size(1), triton.cdiv(key.size(2), TILE)
        tensors = query, key, value, grad, logsumexp, delta, d_query, d_key, d_value
        backward_kernel[grid](*tensors, *ctx.sizes, num_stages=1)
        return d_query.to(query.dtype), d_key, d_value, None, None


def attention(query, key, value, is_causal=False, scale=None, enable_gqa=False):
    width = query.size(-1)
    if width not in (16, 32, 64, 128) or value.size(-1) != width or query.itemsize != 2:
        return NotImplemented
    return Attention.apply(query, key, value, is_causal, scale or width**-0.5)
