"""A tiled, autotuned matmul in Triton. Without a GPU, each of its configurations is checked.

shapelog replay mm --logs reference --models llama3_8b --check-only \
    --impl examples/triton_matmul.py:matmul
"""

import torch
import triton
import triton.language as tl

CONFIGS = [
    triton.Config({"tile_m": 128, "tile_n": 128, "tile_k": 64}, num_warps=8, num_stages=3),
    triton.Config({"tile_m": 64, "tile_n": 128, "tile_k": 64}, num_warps=4, num_stages=4),
]


@triton.autotune(CONFIGS, key=["m", "n", "k"])
@triton.jit
def matmul_kernel(
    a, b, c, m, n, k, a_row, a_column, b_row, b_column,
    tile_m: tl.constexpr, tile_n: tl.constexpr, tile_k: tl.constexpr,
):  # fmt: skip
    tiles_across = tl.cdiv(n, tile_n)
    tile = tl.program_id(0).to(tl.int64)
    rows = tile // tiles_across * tile_m + tl.arange(0, tile_m)[:, None]
    columns = tile % tiles_across * tile_n + tl.arange(0, tile_n)[None, :]
    total = tl.zeros((tile_m, tile_n), tl.float32)
    for start in range(0, k, tile_k):
        inner = (start + tl.arange(0, tile_k)).to(tl.int64)
        across, down = inner[None, :], inner[:, None]
        left = tl.load(a + rows * a_row + across * a_column, (rows < m) & (across < k), other=0)
        right = tl.load(b + down * b_row + columns * b_column, (down < k) & (columns < n), other=0)
        total = tl.dot(left, right, total, input_precision="ieee")
    tl.store(c + rows * n + columns, total, (rows < m) & (columns < n))


def matmul(a: torch.Tensor, b: torch.Tensor):
    (m, k), n = a.shape, b.size(1)
    c = a.new_empty(m, n)

    def grid(config):
        return (triton.cdiv(m, config["tile_m"]) * triton.cdiv(n, config["tile_n"]),)

    matmul_kernel[grid](a, b, c, m, n, k, *a.stride(), *b.stride())
    return c
