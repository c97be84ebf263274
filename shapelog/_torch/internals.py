"""torch's private APIs, under our own names, so that a new release breaks only this package."""

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, TypeAlias

import torch
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from shapelog._util.trees import leaves

__all__ = ["HigherOrderOperator", "OpOverload", "OpOverloadPacket"]


class Mode(TorchDispatchMode):
    """A dispatch mode that neither imports `torch._dynamo` (seconds) nor turns compiling off."""

    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def run_inside(self, op: Any, key: str, args: tuple, kwargs: dict[str, Any]) -> Any:
        """Run one of an op's kernels so that this mode sees the calls that it makes."""
        TorchDispatchMode.__enter__(self)
        try:
            return run_kernel(op, key, *args, **kwargs)
        finally:
            TorchDispatchMode.__exit__(self, None, None, None)


def run_kernel(op: Any, key: str, /, *args: Any, **kwargs: Any) -> Any:
    """The kernel that eager mode runs. `op.decompose` prefers Python ones, which can differ."""
    dispatch_key = getattr(torch._C.DispatchKey, key)
    if isinstance(op, HigherOrderOperator):
        return op.py_kernels[dispatch_key](*args, **kwargs)
    return op._op_dk(dispatch_key, *args, **kwargs)


@functools.cache
def has_kernel(op: OpOverload, key: str) -> bool:
    """Whether the op has a kernel for a dispatch key such as `CUDA`."""
    return is_dispatched(op) and torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key)


def is_composite(op: OpOverload, backend: str) -> bool:
    """Whether autograd splits this op into others before any mode sees it."""
    own = has_kernel(op, backend) or has_kernel(op, "CompositeExplicitAutograd")
    return has_kernel(op, "CompositeImplicitAutograd") and not own


def composite_kernel(op: OpOverload, args: tuple) -> str | None:
    """The kernel that splits this call up, if one does.

    Under `inference_mode` autograd is skipped, and ops such as `linear` reach a mode whole.
    """
    if not has_kernel(op, "CompositeImplicitAutograd"):
        return None
    tensors = [arg for arg in args if isinstance(arg, torch.Tensor)]
    backend = "CUDA" if any(tensor.is_cuda for tensor in tensors) else "CPU"
    has_own_kernels = any(t.is_nested or t.is_quantized or t.is_mkldnn for t in tensors)
    if has_own_kernels or not is_composite(op, backend):
        return None
    override = f"Autograd{backend}"
    return override if has_kernel(op, override) else "CompositeImplicitAutograd"


class Parameter(NamedTuple):
    """One argument of an op's schema."""

    name: str
    type: str  # Tensor, Optional[ScalarType], List[int], ...
    required: bool
    default: Any
    keyword_only: bool
    written: bool


class PythonOp:
    """Work that is replayed as an op is, but that the dispatcher does not know."""

    tags: tuple[torch.Tag, ...] = ()

    def __init__(self, name: str, parameters: Sequence[Parameter], results: int) -> None:
        self.name, self.parameters, self.results = name, tuple(parameters), results

    def __str__(self) -> str:
        return self.name

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def runs_on(self, device: str) -> bool:
        return True

    def with_dtypes(self, change: Callable[[torch.dtype], torch.dtype]) -> "PythonOp":
        """The same work, with any dtypes that it casts to changed."""
        return self


Op: TypeAlias = OpOverload | PythonOp


def parameters(op: Op) -> tuple[Parameter, ...]:
    """The op's arguments, in the order of its schema."""
    return op.parameters if isinstance(op, PythonOp) else _schema_parameters(op)


@functools.cache
def _schema_parameters(op: OpOverload) -> tuple[Parameter, ...]:
    return tuple(
        Parameter(
            argument.name,
            str(argument.real_type),
            not argument.has_default_value(),
            argument.default_value,
            argument.kwarg_only,
            argument.alias_info is not None and argument.alias_info.is_write,
        )
        for argument in op._schema.arguments
    )


def written_tensors(op: Any, args: tuple, kwargs: dict[str, Any]) -> list[torch.Tensor]:
    """Those of a call's arguments that the op changes in place."""
    given = enumerate(parameters(op) if isinstance(op, OpOverload) else ())
    chosen = [args[n] if n < len(args) else kwargs.get(p.name) for n, p in given if p.written]
    return leaves(torch.Tensor, chosen)


def split_arguments(op: Op, arguments: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """Arguments by name as `args` and `kwargs`, positional wherever the schema allows."""
    keywords, positional = dict(arguments), []
    for parameter in parameters(op):
        if parameter.keyword_only or parameter.name not in keywords:
            break
        positional.append(keywords.pop(parameter.name))
    return positional, keywords


def without_defaults(
    op: Op, arguments: dict[str, Any], default_of: Callable[[Parameter], Any]
) -> dict[str, Any]:
    """Leaves off the keywords, and the last positional arguments, that have their defaults."""
    kept = dict(arguments)
    for parameter in reversed(parameters(op)):
        value = kept.get(parameter.name)
        optional = not parameter.required and not isinstance(value, torch.Tensor)
        if optional and repr(value) == repr(default_of(parameter)):
            kept.pop(parameter.name, None)
        elif not parameter.keyword_only:
            break
    return kept


def call(op: Op, arguments: dict[str, Any]) -> Any:
    """Positionally where possible: Python kernels name their arguments as they please."""
    args, kwargs = split_arguments(op, arguments)
    return op(*args, **kwargs)


def is_dispatched(op: OpOverload) -> bool:
    """False for the ops that exist only in TorchScript's interpreter."""
    return torch._C._dispatch_has_kernel(op.name())


def returned_arguments(op: Op) -> tuple[str | None, ...]:
    """For each of an op's results, the argument that it hands back after writing to it."""
    return (None,) * op.results if isinstance(op, PythonOp) else _schema_returns(op)


@functools.cache
def _schema_returns(op: OpOverload) -> tuple[str | None, ...]:
    def alias(slot: Any) -> frozenset[str]:
        info = slot.alias_info
        return frozenset(info.before_set) if info and info.is_write else frozenset()

    names = {alias(argument): argument.name for argument in op._schema.arguments if alias(argument)}
    return tuple(names.get(alias(result)) for result in op._schema.returns)


graph_task_id: Callable[[], int] = torch._C._current_graph_task_id  # -1 outside a backward pass


# By backend and kind of op. It gives what is in force, whichever of torch's APIs set it.
fp32_precision: Callable[[str, str], str] = torch._C._get_fp32_precision_getter


def latest_autograd_node() -> int:
    """The sequence number of this thread's newest node. Autograd makes it before a mode runs."""
    return torch._C._autograd._get_sequence_nr() - 1


def running_autograd_node() -> int:
    """The sequence number of the node that a backward pass is running, or -1."""
    node = torch._C._current_autograd_node()
    return -1 if node is None else node._sequence_nr()


GRADIENT_ACCUMULATOR = 2**64 - 1  # the sequence number of the nodes that set `.grad`


def in_fake_mode() -> bool:
    """Whether tensors made now hold no memory, as while torch traces a program."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def is_plain_tensor_op(op: Any) -> bool:
    """Whether it is no composite, and takes a tensor, so that a fake call shows in its types."""
    if type(op) is not OpOverload or has_kernel(op, "CompositeImplicitAutograd"):
        return False
    return any(parameter.type in ("Tensor", "List[Tensor]") for parameter in parameters(op))


def direct_call(op: OpOverload) -> Callable:
    """The op, without its Python wrapper."""
    return op._op


def without_modes() -> AbstractContextManager:
    """Inside it, no dispatch mode sees a call."""
    return _disable_current_modes()


def push_mode(mode: TorchDispatchMode) -> None:
    """In this thread, and without the mode's own `__enter__`."""
    torch.utils._python_dispatch._push_mode(mode)


def pop_mode() -> None:
    """Undoes `push_mode`."""
    torch.utils._python_dispatch._pop_mode()


def fake_mode() -> AbstractContextManager:
    """Inside it, tensors are made without memory and ops give only their results' layout."""
    from torch._subclasses.fake_tensor import FakeTensorMode

    return FakeTensorMode(allow_fallback_kernels=False, allow_non_fake_inputs=True)


def handles_dispatch(tensor_type: type) -> bool:
    """Whether a tensor subclass has a `__torch_dispatch__` of its own."""
    handler = getattr(tensor_type, "__torch_dispatch__", None)
    return handler not in (None, torch._C._disabled_torch_dispatch_impl)


def keep_compilation_metrics() -> None:
    """From now on, and all of them: by default torch keeps only the last few."""
    from torch._dynamo import utils

    utils.clear_compilation_metrics()
    utils.set_compilation_metrics_limit(1 << 16)


def is_graph_break(error: Exception) -> bool:
    """Whether the compiler refused code that it cannot trace."""
    from torch._dynamo import exc

    return isinstance(error, exc.Unsupported | exc.UserError)


def compilation_metrics() -> list[Any]:
    """torch's record of each graph that it has compiled."""
    from torch._dynamo import utils

    return utils.get_compilation_metrics()


def hide_from_compiler(function: Callable) -> None:
    """Stop `torch.compile` from tracing a function, or what it calls, without importing it."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


def never_compiled(function: Callable) -> Callable:
    """It runs as Python even where compiled code calls it."""
    return torch._disable_dynamo(functools.wraps(function)(lambda *args: function(*args)))


def stored_entries(sparse: torch.Tensor) -> int:
    """How many elements a sparse tensor stores."""
    return sparse._nnz()


def nested_shapes(nested: torch.Tensor) -> list[list[int]]:
    """The shape of each part of a nested tensor."""
    return nested._nested_tensor_size().tolist() if nested.size(0) else []


def map_parts(change: Callable[[torch.Tensor], torch.Tensor], tensor: torch.Tensor) -> torch.Tensor:
    """A sparse COO or nested tensor like this one, over changed copies of its dense parts."""
    if tensor.is_nested:
        geometry = tensor._nested_tensor_size(), tensor._nested_tensor_strides()
        offsets = tensor._nested_tensor_storage_offsets()
        return torch._nested_view_from_buffer(change(tensor.values()), *geometry, offsets)
    if tensor.layout != torch.sparse_coo:
        raise NotImplementedError(f"{tensor.layout} tensors are not simulated")
    indices, values = change(tensor._indices()), change(tensor._values())
    return sparse_coo(indices, values, tensor.shape, tensor.is_coalesced())


def sparse_coo(
    indices: torch.Tensor, values: torch.Tensor, shape: Sequence[int], coalesced: bool = False
) -> torch.Tensor:
    """Reads no values, unlike the public constructor."""
    return torch.ops.aten._sparse_coo_tensor_with_dims_and_tensors(
        *(len(indices), values.dim() - 1, shape, indices, values),
        dtype=values.dtype,
        layout=torch.sparse_coo,
        device=values.device,
        is_coalesced=coalesced,
    )


def stall_gpu(cycles: int) -> None:
    """Queue a kernel that only spins."""
    torch.cuda._sleep(cycles)


def answering_is_capturing(answer: Callable[[], bool]) -> AbstractContextManager:
    """Replaces what `torch.cuda.is_current_stream_capturing` asks."""
    from unittest import mock

    return mock.patch.object(torch.cuda.graphs, "_cuda_isCurrentStreamCapturing", answer)


MODULE_CALL = torch.nn.Module._call_impl.__code__


def around_module_calls(wrapper: Callable[..., Any]) -> AbstractContextManager:
    """Each call of a module becomes `wrapper(proceed, module, *args, **kwargs)`."""
    from unittest import mock

    proceed = torch.nn.Module._call_impl

    def call(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return wrapper(proceed, module, *args, **kwargs)

    return mock.patch.object(torch.nn.Module, "_call_impl", call)


def inner_tensors(tensor: torch.Tensor) -> list[torch.Tensor]:
    """The plain tensors that hold the memory of a wrapper such as a DTensor, or else itself."""
    if not hasattr(tensor, "__tensor_flatten__"):
        return [tensor]
    # Not by calling that, since some read a tensor's value in it.
    slots = getattr(type(tensor), "__slots__", ())
    parts = (getattr(tensor, name, None) for name in (*vars(tensor), *slots))
    return [inner for p in parts if isinstance(p, torch.Tensor) for inner in inner_tensors(p)]


def has_storage(tensor: torch.Tensor) -> bool:
    """False inside `vmap` and `grad`, whose tensors wrap others."""
    return not torch._C._functorch.is_functorch_wrapped_tensor(tensor)


def registered_ops() -> list[str]:
    """Every overload that the dispatcher knows, as `aten.mm.default`."""
    names = torch._C._dispatch_get_all_op_names()
    return [(name if "." in name else f"{name}.default").replace("::", ".") for name in names]


def after_backward_pass(callback: Callable[[], None]) -> None:
    """Calls it when the backward pass that is running on this thread has ended without an error."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


@functools.cache
def fusable_ops() -> frozenset[str]:
    """The bare names that can stand in the name of one of Inductor's kernels."""
    ops = (op.split(".") for op in registered_ops())
    names = (name for space, name, _ in ops if space == "aten" and not name.endswith("_"))
    others = "convert_element_type inductor_lookup_seed inductor_random prepare_softmax_online"
    return frozenset((*names, *others.split(), "flex_attention", "flex_attention_backward"))


def allow_cuda_after_forks() -> None:
    """For a simulated GPU, which has no driver whose state a fork could break."""
    torch.cuda._is_in_bad_fork = lambda: False
