"""Recurrent layers: input [steps, batch, input_size], or [tokens, input_size] when packed."""

import math
from typing import Any

from shapelog.core.ops.arguments import Arguments, Unknown
from shapelog.core.ops.family import Columns, Family, Sizes
from shapelog.core.ops.members import OpSet
from shapelog.core.ops.traffic import whole_tensors

# One call is one layer in one direction, steps first, whatever its arguments say of the module.
_SINGLE_LAYER = OpSet("mkldnn_rnn_layer*")
# These only combine gates, which separate GEMMs have computed.
_CELLS = OpSet("_thnn_fused_*_cell*")
_GATES = {0: 1, 1: 1, 2: 4, 3: 3}  # by `mode`: ReLU, tanh, LSTM and GRU


def _sizes(args: Arguments) -> Sizes:
    if args.op in _CELLS:
        batch, hidden_size = args.tensor("cx", "hx", "grad_hy", min_dims=2).shape[-2:]
        steps, input_size = 1, None
    else:
        shape = args.tensor("input", min_dims=2).shape
        batch = args.tensor("hx", "hx_", min_dims=2).shape[-2]
        steps, input_size, hidden_size = _steps(args, shape), shape[-1], args.integer("hidden_size")
    is_whole_module = args.op not in _CELLS and args.op not in _SINGLE_LAYER
    return {
        "batch": batch,
        "steps": steps,
        "input_size": input_size,
        "hidden_size": hidden_size,
        "layers": args.integer("num_layers") if is_whole_module else 1,
        "bidirectional": is_whole_module and args.flag("bidirectional"),
    }


def _steps(args: Arguments, input_shape: tuple[int, ...]) -> int:
    if len(input_shape) == 2:
        batch_sizes = args.get("batch_sizes")
        if not isinstance(batch_sizes, tuple):
            raise Unknown("batch_sizes")
        return len(batch_sizes)
    if args.flag("batch_first") and args.op not in _SINGLE_LAYER:
        return input_shape[1]
    return input_shape[0]


def _weights(args: Arguments) -> int:
    """The elements of all weight matrices, each of which multiplies every token once."""
    sizes, mode = _sizes(args), args.integer("mode")
    if mode not in _GATES:
        raise Unknown("mode")
    hidden, projected = sizes["hidden_size"], args.integer("proj_size", default=0)
    state = projected or hidden
    directions = 2 if sizes["bidirectional"] else 1

    def layer(width: int) -> int:
        return directions * (_GATES[mode] * hidden * (width + state) + projected * hidden)

    return layer(sizes["input_size"]) + (sizes["layers"] - 1) * layer(directions * state)


def _flops(args: Arguments) -> int:
    if args.op in _CELLS:
        return 0
    tokens = math.prod(args.tensor("input").shape[:-1])
    forward = 2 * tokens * _weights(args)
    if not args.has("grad_output"):
        return forward
    # The gradients of the inputs and states are always computed; those of the weights on request.
    *_, of_weights = args.integers("output_mask", length=4, default=True)
    return forward * (1 + of_weights)


def _bytes(args: Arguments) -> int:
    outputs = args.signature.output_tensors
    if args.get("weight_buf") is not None and not args.has("grad_output") and outputs:
        return whole_tensors(args, {"weight_buf": 0}, outputs[:-1])  # it hands the buffer back
    return whole_tensors(args, {"weight_buf": 0})  # the same memory as `weight`


def _cells(sizes: Sizes) -> dict[str, Any]:
    return {
        "B": sizes["batch"],
        "steps": sizes["steps"],
        "in": sizes["input_size"],
        "hidden": sizes["hidden_size"],
        "L": f"{sizes['layers']}x2" if sizes["bidirectional"] else sizes["layers"],
    }


def _brief(cells: dict[str, Any]) -> str:
    if cells["in"] is None:
        return "{B}x{hidden}".format(**cells)
    return "{B}x{steps}x{in}>{hidden} L{L}".format(**cells)


RNN = Family(
    "rnn",
    OpSet("_cudnn_rnn _cudnn_rnn_backward miopen_rnn* mkldnn_rnn_layer* _thnn_fused_*_cell*"),
    sizes=_sizes,
    flops=_flops,
    bytes=_bytes,
    columns=Columns(cells=_cells, brief=_brief, legend={"steps": "L: layers, x2 if bidirectional"}),
    abbreviations={"backward": "bwd"},
    tolerance_factor=3,  # its kernels round the state at every step
)
