"""Recurrent layers. torch asks cuDNN itself how to lay these out, so here we answer for it."""

import functools
from typing import Any

import torch
from torch import Tensor

from shapelog._torch import internals

aten = torch.ops.aten
_LSTM = 2
_CUDNN_MODES = {aten.rnn_relu: 0, aten.rnn_tanh: 1, aten.lstm: _LSTM, aten.gru: 3}


@functools.cache
def steer_recurrent_layers() -> torch.library.Library:
    library = torch.library.Library("aten", "IMPL")
    for packet, mode in _CUDNN_MODES.items():
        for op in (packet.input, packet.data):
            library.impl(op, functools.partial(_recurrent_layer, op, mode), "AutogradCUDA")
    return library


def _uses_cudnn(sequence: Tensor) -> bool:
    if not torch.backends.cudnn.enabled or sequence.numel() == 0:
        return False
    takes_bf16 = torch.__version__ >= "2.10" and (torch.backends.cudnn.version() or 0) >= 91300
    return sequence.dtype != torch.bfloat16 or takes_bf16


def _recurrent_layer(op: Any, mode: int, *positional: Any) -> tuple:
    if not _uses_cudnn(positional[0]):
        return internals.run_kernel(op, "CompositeImplicitAutograd", *positional)
    args = dict(zip((p.name for p in internals.parameters(op)), positional, strict=True))
    sequence, weights = positional[0], list(args["params"])
    state = list(args["hx"]) if mode == _LSTM else [args["hx"]]
    if torch.is_autocast_enabled("cuda"):  # torch's wrapper casts to fp16, whatever was asked for
        sequence, state, weights = (
            sequence.half(),
            [part.half() for part in state],
            [weight.half() for weight in weights],
        )
    hidden = state[-1].size(2)
    projection = 0 if state[0].size(2) == hidden else state[0].size(2)
    drops = args["train"] and args["dropout"] > 0
    with torch.autocast("cuda", enabled=False):
        results = aten._cudnn_rnn(
            *(sequence, weights, (4 if args["has_biases"] else 2) + bool(projection)),
            *(_flat_buffer(weights), state[0], state[1] if mode == _LSTM else None),
            *(mode, hidden, projection, args["num_layers"], args.get("batch_first", False)),
            *(args["dropout"], args["train"], args["bidirectional"]),
            args["batch_sizes"].tolist() if "batch_sizes" in args else [],
            _dropout_state() if drops else None,
        )
    return results[: 1 + len(state)]


@functools.cache
def _dropout_state() -> Tensor:
    with internals.without_modes():
        return torch.empty(2 << 20, dtype=torch.uint8, device="cuda")


def _flat_buffer(weights: list[Tensor]) -> Tensor | None:
    """The one buffer that `flatten_parameters` has put the weights in, if it has."""
    if len({weight.untyped_storage().data_ptr() for weight in weights}) > 1:
        return None
    empty = torch.empty(0, dtype=weights[0].dtype, device=weights[0].device)
    return empty.set_(weights[0].untyped_storage())


def flatten_weights(args: dict[str, Any]) -> Tensor:
    """Move a layer's weights into one buffer, with the matrices before the biases."""
    weights = sorted(args["weight_arr"], key=lambda weight: -weight.dim())
    buffer, offset = weights[0].new_empty(sum(weight.numel() for weight in weights)), 0
    for weight in weights:
        weight.set_(buffer.untyped_storage(), offset, weight.shape)
        offset += weight.numel()
    return buffer
