"""The results of cuDNN's recurrent layers, and of the fused cells."""

from typing import Any

import torch
from torch import Tensor

from shapelog._torch import internals
from shapelog.capture.infer.meta import shape_rule

aten = torch.ops.aten
# Values kept for the backward pass, per token and hidden unit, by cuDNN's mode: ReLU, tanh, LSTM
# and GRU. The LSTM's is read off logs from a real GPU; the others follow its pattern of one per
# gate and one for the state.
_RESERVED = (2, 2, 5, 4)


def _time_major(like: Tensor, args: dict[str, Any]) -> Tensor:
    """cuDNN always works time-major, and a batch-first result is a transposed view of that."""
    if args["batch_first"] and not args["batch_sizes"]:
        return like.new_empty(like.transpose(0, 1).shape).transpose(0, 1)
    return like.new_empty(like.shape)


@shape_rule(aten._cudnn_rnn_flatten_weight.default)
def _flat_weights(op: Any, args: dict[str, Any]) -> Tensor:
    return args["weight_arr"][0].new_empty(sum(weight.numel() for weight in args["weight_arr"]))


@shape_rule(aten._cudnn_rnn.default)
def _cudnn_rnn(op: Any, args: dict[str, Any]) -> tuple:
    output, hidden, cell, _, _ = internals.call(op, args)
    units = output.numel() // output.size(-1) * args["hidden_size"] * hidden.size(0)
    reserved = units * _RESERVED[args["mode"]] * output.itemsize + 16 if args["train"] else 0
    return (
        *(_time_major(output, args), hidden, cell.to(output.dtype)),
        output.new_empty(reserved, dtype=torch.uint8),
        output.new_empty(sum(weight.numel() for weight in args["weight"])),
    )


@shape_rule(aten._cudnn_rnn_backward.default)
def _cudnn_rnn_backward(op: Any, args: dict[str, Any]) -> tuple:
    states = (None if args[name] is None else torch.empty_like(args[name]) for name in ("hx", "cx"))
    weights = [torch.empty_like(weight) for weight in args["weight"] if args["output_mask"][3]]
    return _time_major(args["input"], args), *states, weights


@shape_rule(aten._thnn_fused_gru_cell.default)
def _gru_cell(op: Any, args: dict[str, Any]) -> tuple:
    batch, hidden = args["hx"].shape
    return args["hx"].new_empty(batch, hidden), args["hx"].new_empty(batch, 5 * hidden)


@shape_rule(aten._thnn_fused_gru_cell_backward.default)
def _gru_cell_backward(op: Any, args: dict[str, Any]) -> tuple:
    new, (batch, hidden) = args["workspace"].new_empty, args["grad_hy"].shape
    biases = (new(3 * hidden) if args["has_bias"] else None for _ in range(2))
    return new(batch, 3 * hidden), new(batch, 3 * hidden), new(batch, hidden), *biases
