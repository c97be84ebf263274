"""What a backward op expects its forward op to have saved. We run that op to get it."""

import functools

import torch

from shapelog._torch.internals import OpOverload
from shapelog.core.ops import bare_name
from shapelog.rebuild.inputs import Draft, change, from_forward, probability, rule
from shapelog.rebuild.resolve import resolve_op

aten = torch.ops.aten
saved_rule = functools.partial(rule, saved=True)


def _forward_of(draft: Draft) -> OpOverload:
    return resolve_op(f"aten.{bare_name(draft.signature.op).removesuffix('_backward')}.default")


@saved_rule("max_pool?d_with_indices_backward")
def _pooling_indices(draft: Draft) -> None:
    from_forward(draft, _forward_of(draft), "_ indices")


@saved_rule("adaptive_max_pool?d_backward fractional_max_pool?d_backward")
def _adaptive_pooling_indices(draft: Draft) -> None:
    dims = 3 if "3d" in draft.signature.op else 2
    source = draft["self"]
    planes = (1, *source.shape[:-dims])[-2:]
    samples = torch.rand(*planes, dims, device=source.device).to(source.dtype) * 0.99
    size = draft["grad_output"].shape[-dims:]
    from_forward(draft, _forward_of(draft), "_ indices", output_size=size, random_samples=samples)


@saved_rule("native_layer_norm_backward")
def _layer_statistics(draft: Draft) -> None:
    from_forward(draft, _forward_of(draft), "_ mean rstd", eps=1e-5)


@saved_rule("native_group_norm_backward")
def _group_statistics(draft: Draft) -> None:
    from_forward(draft, _forward_of(draft), "_ mean rstd", bias=None, eps=1e-5)


@saved_rule("_fused_rms_norm_backward")
def _rms_statistics(draft: Draft) -> None:
    change(draft, "rstd", lambda values: values.abs() / 8 + 1)


@saved_rule("native_batch_norm_backward")
def _batch_statistics(draft: Draft) -> None:
    saved = draft["save_mean"]
    if saved is not None and saved.numel() and draft["input"].numel() > saved.numel():
        fixed = {"bias": None, "running_mean": None, "running_var": None, "momentum": 0.0}
        from_forward(draft, _forward_of(draft), "_ save_mean save_invstd", training=True, **fixed)


@saved_rule("cudnn_batch_norm_backward")
def _cudnn_batch_statistics(draft: Draft) -> None:
    fixed = {"running_mean": None, "running_var": None, "exponential_average_factor": 0.0}
    saved = "_ save_mean save_var reserveSpace"
    from_forward(draft, _forward_of(draft), saved, bias=draft["weight"], training=True, **fixed)


@saved_rule("_softmax_backward_data _log_softmax_backward_data")
def _softmax_output(draft: Draft) -> None:
    normalise = torch.log_softmax if "log" in draft.signature.op else torch.softmax
    change(draft, "output", lambda scores: normalise(scores, draft["dim"]))


@saved_rule("nll_loss_backward nll_loss2d_backward")
def _total_weight(draft: Draft) -> None:
    target, weight = draft["target"].long(), draft["weight"]
    counted = target[target != draft["ignore_index"]]
    draft["total_weight"] = torch.tensor(len(counted)) if weight is None else weight[counted].sum()


@saved_rule("sigmoid_backward tanh_backward")
def _activation_output(draft: Draft) -> None:
    change(draft, "output", torch.tanh if "tanh" in draft.signature.op else probability)


@saved_rule("_scaled_dot_product_*_backward")
def _attention_statistics(draft: Draft) -> None:
    forward = _forward_of(draft)
    if draft["query"].is_cpu and "cpu" not in draft.signature.op:  # a GPU's call, moved here
        forward = aten._scaled_dot_product_flash_attention_for_cpu.default
        from_forward(
            draft, forward, "out logsumexp", dropout_p=0.0, attn_mask=draft.get("attn_bias")
        )
        return
    if "efficient" in draft.signature.op:
        saved = "out logsumexp philox_seed philox_offset"
    else:
        saved = "out logsumexp cum_seq_q cum_seq_k _ _ philox_seed philox_offset"
    from_forward(draft, forward, saved, compute_log_sumexp=True)


@saved_rule("_flash_attention_backward _efficient_attention_backward _cudnn_attention_backward")
def _inner_attention_statistics(draft: Draft) -> None:
    kernel = draft.signature.op.split("_")[1]
    saved = {
        "flash": "out logsumexp rng_state unused",
        "efficient": "out logsumexp philox_seed philox_offset",
        "cudnn": "out logsumexp _ _ _ _ philox_seed philox_offset",
    }
    forward = resolve_op(f"aten._{kernel}_attention_forward.default")
    from_forward(draft, forward, saved[kernel], compute_log_sumexp=True, return_debug_mask=False)


@saved_rule("_ctc_loss_backward")
def _ctc_alphas(draft: Draft) -> None:
    as_tensors = isinstance(draft["input_lengths"], torch.Tensor)
    forward = aten._ctc_loss.Tensor if as_tensors else aten._ctc_loss.default
    from_forward(draft, forward, "neg_log_likelihood log_alpha")


@saved_rule("_cudnn_rnn _cudnn_rnn_backward")
def _cudnn_recurrent_state(draft: Draft) -> None:
    if not draft["input"].is_cuda:
        return
    if draft["dropout_state"] is not None:
        where = {"dtype": torch.uint8, "device": draft["input"].device}
        from_forward(
            draft, aten._cudnn_init_dropout_state.default, "dropout_state", dropout_seed=1, **where
        )
    if "reserve" in draft:
        from_forward(draft, aten._cudnn_rnn.default, "output _ _ reserve")


@saved_rule("mkldnn_rnn_layer_backward")
def _onednn_workspace(draft: Draft) -> None:
    weights = {f"weight{index}": draft[f"weight{index + 1}"] for index in range(4)}
    from_forward(
        draft, _forward_of(draft), "output hy_ cy_ workspace", cx_=draft["cx_tmp"], **weights
    )
