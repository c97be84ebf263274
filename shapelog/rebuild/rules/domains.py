"""Values that must lie in a range, or the op raises, or gives NaNs and takes another path."""

import torch

from shapelog.rebuild.inputs import Draft, change, make_variance, positive, probability, rule
from shapelog.rebuild.tensors import assign


@rule("log log2 log10 sqrt rsqrt lgamma digamma polygamma igamma igammac")
@rule("poisson _standard_gamma* _sample_dirichlet multinomial special_zeta")
def _positive_input(draft: Draft) -> None:
    change(draft, "self", positive)


@rule("xlogy special_xlog1py igamma igammac")
def _positive_other(draft: Draft) -> None:
    change(draft, "other", positive)


@rule("log1p")
def _above_minus_one(draft: Draft) -> None:
    change(draft, "self", lambda values: torch.where(values > -0.9, values, -values))


def _not_near_zero(values: torch.Tensor) -> torch.Tensor:
    """They keep their signs, or a kernel that drops a sign would pass."""
    return positive(values).copysign(values)


@rule("pow reciprocal")
def _base(draft: Draft) -> None:
    exponent = draft.get("exponent", -1)
    exponents = exponent if isinstance(exponent, list) else [exponent]
    if not all(isinstance(power, int | float) and power % 1 == 0 for power in exponents):
        change(draft, "self", positive)
    elif min(exponents, default=0) < 0:
        change(draft, "self", _not_near_zero)


@rule("div addcdiv floor_divide remainder fmod")
def _divisor(draft: Draft) -> None:
    change(draft, "other tensor2", _not_near_zero)
    divisor = draft.get("other")
    if isinstance(divisor, torch.Tensor) and not divisor.is_floating_point():
        assign(divisor, divisor.masked_fill(divisor == 0, 1))


@rule("acosh mvlgamma")
def _above_one(draft: Draft) -> None:
    change(draft, "self", lambda values: positive(values) + draft.get("p", 1))


@rule("asin acos atanh erfinv logit logit_backward special_ndtri")
def _unit_interval(draft: Draft) -> None:
    change(draft, "self", probability)


@rule("bernoulli binomial")
def _chance(draft: Draft) -> None:
    change(draft, "p prob" if "p" in draft or "prob" in draft else "self", probability)
    change(draft, "count", lambda values: (positive(values) * 8).round())


@rule("normal *batch_norm* _fused_adam* _fused_adagrad *fake_quantize* _scaled_mm*")
@rule("_amp_foreach_non_finite_check_and_unscale _amp_update_scale quantize_per_*")
def _spreads_and_scales(draft: Draft) -> None:
    change(draft, "std save_invstd save_var invstd counts scale scales scale_a scale_b", positive)
    for name in ("running_var", "state_sums", "exp_avg_sqs", "max_exp_avg_sqs"):
        make_variance(draft, name)
    change(draft, "inv_scale grad_scale lr", probability)
    change(draft, "state_steps", lambda steps: (positive(steps) * 8).ceil())
    change(draft, "found_inf", torch.zeros_like)  # or the step is skipped


@rule("*fake_quantize* quantize_per_*")
def _zero_point(draft: Draft) -> None:
    for name in ("zero_point", "zero_points"):
        if isinstance(draft.get(name), torch.Tensor):
            draft[name] = torch.tensor(max(draft.get("quant_min", 0), 0))


@rule("grid_sampler_* cudnn_grid_sampler*")
def _sampling_grid(draft: Draft) -> None:
    change(draft, "grid", torch.tanh)


@rule("fractional_max_pool?d")
def _pooling_samples(draft: Draft) -> None:
    change(draft, "random_samples", probability)


@rule("searchsorted bucketize histogram _histogramdd_from_bin_tensors")
def _sorted_edges(draft: Draft) -> None:
    if draft.get("sorter") is not None:
        draft["sorter"] = draft["sorted_sequence"].argsort(-1)
        return
    for name in ("sorted_sequence", "boundaries", "bins"):
        value = draft.get(name)
        for edges in value if isinstance(value, list) else [value]:
            if isinstance(edges, torch.Tensor):
                assign(edges, edges.sort(-1).values)


@rule("_assert_async _functional_assert_async")
def _assertion_holds(draft: Draft) -> None:
    draft["self"] = torch.tensor(1)


@rule("_nested_tensor_from_mask*")
def _left_aligned_mask(draft: Draft) -> None:
    draft["mask"] = draft["mask"].sort(-1, descending=True).values


@rule("nms roi_align _roi_align_backward roi_pool ps_roi_align")
def _boxes(draft: Draft) -> None:
    """Corners in order and inside the image; a region's first column picks its image."""
    boxes = draft["dets" if "dets" in draft else "rois"]
    if "input" in draft:
        images, _, height, width = draft["input"].shape
    else:
        images, height, width = (draft.get(k, 512) for k in ("batch_size", "height", "width"))
    extent = torch.tensor([width, height]) / draft.get("spatial_scale", 1)
    corners = (torch.rand(len(boxes), 2, 2) * extent).sort(1).values.flatten(1)
    columns = torch.cat([torch.randint(max(images, 1), (len(boxes), 1)), corners], 1)
    assign(boxes, columns[:, -boxes.size(1) :])
