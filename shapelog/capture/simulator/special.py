"""The ops that the simulator cannot treat as "inputs' layouts in, results' layouts out"."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shapelog._torch import distributed, internals
from shapelog._util.trees import leaves, map_leaves
from shapelog.capture.infer.values import masks_in, reads_values
from shapelog.capture.simulator import rnn
from shapelog.capture.simulator.contents import set_source, source_of, view_of
from shapelog.capture.simulator.layout import is_dense
from shapelog.core.ops import bare_name

aten = torch.ops.aten

COLLECTIVES = {"c10d", "_c10d_functional"}
_EXCHANGES = ("allgather", "reduce_scatter", "alltoall")
_MOST_EXCHANGED = 1 << 16  # elements that a simulated collective really copies
# Sizes that only cuDNN knows, and that we estimate.
CAVEATS = {aten._cudnn_rnn.default: "workspace"}

_NO_KERNEL = {
    *("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "set_", "resize_", "resize_as_"),
    *("record_stream", "is_same_size", "is_set_to", "is_pinned", "is_coalesced", "_coalesced_"),
    *("_has_compatible_shallow_copy_type", "_sparse_coo_tensor_with_dims_and_tensors", "_nnz"),
    *("sparse_dim", "dense_dim", "_nested_tensor_size", "_nested_tensor_strides"),
    *("_nested_tensor_storage_offsets", "_efficientzerotensor"),
}


@functools.cache
def launches_no_kernel(op: Any) -> bool:
    if op.is_view or torch.Tag.inplace_view in op.tags or op.namespace in ("profiler", "prim"):
        return True
    return op.namespace == "aten" and bare_name(op) in _NO_KERNEL


def collective_kernel(op: Any, device: torch.device) -> str:
    backend = device.type.upper()
    return backend if internals.has_kernel(op, backend) else "CompositeExplicitAutograd"


def received_floats(op: Any, args: tuple) -> list[Tensor]:
    """The outputs of a large gather or scatter on a GPU. They steer no program."""
    if op.namespace != "c10d" or not any(word in str(op) for word in _EXCHANGES):
        return []
    tensors = leaves(Tensor, args)
    is_large = sum(tensor.numel() for tensor in tensors) > _MOST_EXCHANGED
    is_data = all(t.is_cuda and (t.is_floating_point() or t.dtype == torch.uint8) for t in tensors)
    return leaves(Tensor, args[0]) if is_large and is_data else []


def exchanged(op: Any, arguments: dict[str, Any]) -> list[tuple[Tensor, Tensor]]:
    """What a gather or scatter copies to where. Older fake groups leave their outputs unwritten."""
    if str(op) == "c10d.gather_.default":
        outputs = leaves(Tensor, arguments["output_tensors"])
        return [(output, arguments["input_tensors"][0]) for output in outputs]
    if str(op) == "c10d.scatter_.default" and arguments["input_tensors"]:
        own = arguments["input_tensors"][0][arguments["root_rank"]]
        return [(arguments["output_tensors"][0], own)]
    return []


def needs_values(op: Any, arguments: dict[str, Any], tensors: list[Tensor]) -> bool:
    if reads_values(op) and arguments.get("output_size") is None:
        return True
    if arguments.get("layout") not in (None, torch.strided):
        return True
    return not all(is_dense(tensor) and not tensor.is_quantized for tensor in tensors)


def masks_to_indices(indices: list[Tensor | None], read: Callable[[Tensor], Tensor]) -> list:
    expanded: list[Tensor | None] = []
    for index in indices:
        if index is not None and masks_in([index]):
            expanded += read(index).nonzero().unbind(1)
        else:
            expanded.append(index)
    return expanded


def make_directly(op: Any, arguments: dict[str, Any]) -> Any:
    """The result of a call that needs neither a plan nor values, or None for any other."""
    if op is aten._cudnn_rnn_flatten_weight.default:
        return rnn.flatten_weights(arguments)
    if op.overloadpacket is aten._use_cudnn_ctc_loss:  # only its form with lists runs no kernel
        lengths = {k: v for k, v in arguments.items() if k.endswith("_lengths")}
        listed = map_leaves(Tensor, lambda tensor: view_of(tensor).read().tolist(), lengths)
        targets = torch.empty_like(arguments["targets"], device="cpu")
        on_host = op is aten._use_cudnn_ctc_loss.Tensor
        return aten._use_cudnn_ctc_loss.default(
            **arguments | listed | ({"targets": targets} if on_host else {})
        )
    if str(op).startswith("aten._use_miopen_ctc_loss"):
        return False
    if op is aten._pin_memory.default:
        pinned = op(**arguments)
        if source := source_of(arguments["self"]):
            set_source(pinned, *source)
        return pinned
    if str(op) == "c10d.allreduce_.default":  # DDP wants a result, which a fake group omits
        return arguments["tensors"], distributed.finished_work(arguments["tensors"])
    if op is aten._embedding_bag_backward.default and arguments["sparse"]:
        grad, lookups = arguments["grad"], arguments["indices"].numel()
        rows = torch.empty((1, lookups), dtype=torch.int64, device="cpu").zero_()
        rows = rows if grad.is_cpu else torch.empty_like(rows, device=grad.device)
        shape = (arguments["num_weights"], grad.size(1))
        return internals.sparse_coo(rows, grad.new_empty(lookups, grad.size(1)), shape)
    return None
