"""The dtype errors that the CPU's kernels raise and meta kernels let pass.

Without these, a model on `sim:cpu` that mixes fp32 inputs with bf16 weights would seem to run.
On a simulated GPU, torch's own CUDA code raises its errors.
"""

from typing import Any

import torch

from shapelog._util.trees import leaves
from shapelog.core.ops import bare_name, family_of

_HALVES = (torch.bfloat16, torch.float16)
_NORM = ("input", "weight", "bias")
# The floating-point arguments that must share one dtype. None means all of them.
_SAME_DTYPE: dict[str, tuple[str, ...] | None] = {
    **dict.fromkeys(("mm", "addmm", "bmm", "baddbmm", "addbmm", "mv", "addmv", "dot")),
    **dict.fromkeys(("convolution", "convolution_backward", "_prelu_kernel")),
    **dict.fromkeys(("_cdist_forward",)),
    **dict.fromkeys(("grid_sampler_2d", "grid_sampler_3d", "binary_cross_entropy")),
    **dict.fromkeys(("nll_loss_forward", "nll_loss2d_forward", "index_add", "index_copy")),
    **dict.fromkeys(("scatter", "scatter_add", "scatter_reduce", "masked_scatter", "roi_align")),
    **dict.fromkeys(("index_put", "_index_put_impl", "_embedding_bag", "nms")),
    **dict.fromkeys(("mse_loss_backward", "smooth_l1_loss_backward", "huber_loss_backward")),
    "lerp": ("self", "end"),
}
_NO_BF16_ON_CPU = (
    *("_fft_", "linalg_inv", "linalg_lu", "linalg_cholesky", "linalg_eig", "linalg_qr", "_linalg_"),
    *("_ctc_loss", "_cdist_", "nms", "roi_align", "fake_quantize_per_channel"),
    "_fused_moving_avg_obs_fq_helper",
)


def check_dtypes(op: Any, arguments: dict[str, Any]) -> None:
    name = bare_name(op).removesuffix("_")

    def floats(names: tuple[str, ...] | None) -> list[torch.dtype]:
        tensors = leaves(torch.Tensor, [arguments.get(key) for key in names or arguments])
        return [tensor.dtype for tensor in tensors if tensor.is_floating_point()]

    mixed = name in _SAME_DTYPE and len(set(dtypes := floats(_SAME_DTYPE[name]))) > 1
    if family_of(str(op)) == "norm" and name.endswith("norm") and not mixed:
        dtypes = floats(_NORM)  # a half input may have fp32 weights, but not the other way
        mixed = len(set(dtypes)) > 1 and dtypes[0] not in _HALVES
    if mixed:
        found = " and ".join(dict.fromkeys(map(str, dtypes)))
        raise RuntimeError(f"{op} needs operands of one dtype, but got {found}")
    if name.startswith(_NO_BF16_ON_CPU) and torch.bfloat16 in floats(None)[:1]:
        raise RuntimeError(f"{op} has no kernel for torch.bfloat16")
