"""A call as Python source that needs only torch.

It holds only numbers, `repr`s and names that have been resolved, so a log cannot add code.
"""

import contextlib
import functools
import keyword
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from shapelog._torch import internals
from shapelog._torch.tensors import distinct_part
from shapelog._util.trees import leaves
from shapelog.core.ops.members import OpSet
from shapelog.core.ops.regions import PACK, PICK, STEP_FUNCTIONS
from shapelog.core.ops.triton import is_launch
from shapelog.core.signature import Signature, Symbol, TensorSpec, Value, tensors_in
from shapelog.core.signature.region import Step, variable
from shapelog.interop.source import NotExpressible
from shapelog.rebuild.call import InvalidInputs, checked_op, rebuild, storage_reached
from shapelog.rebuild.inputs import rules_for
from shapelog.rebuild.resolve import resolve_op
from shapelog.rebuild.rules.fused import weight_scale
from shapelog.rebuild.tensors import SMALL_INTEGERS, Fill, make_tensor

_LITERAL_ELEMENTS = 4096  # integer tensors up to this size are written out
_LONGEST_AXIS_NUMBER = 16
_PLAIN_ATTENTION = OpSet(
    """_scaled_dot_product_flash_attention _scaled_dot_product_efficient_attention
    _scaled_dot_product_cudnn_attention _scaled_dot_product_flash_attention_for_cpu"""
)
_REPEATING = Fill(block=4099)  # more values than are ever looked at
_SURVEYED_BYTES = 32 << 20
_SURVEYED_INTEGERS = 1 << 21  # drawing one takes some 30 bytes, whatever its dtype

# What the source calls to make a tensor. It expects a `DEVICE`.
TENSOR_FUNCTION = '''def tensor(
    shape, strides, dtype, offset=0, device=DEVICE, room=0, between=None, ends=False, values=None,
    scale=1,
):
    """Normal values, uniform ones `between` two bounds (with both `ends`), or the given ones."""
    extent = 0 if 0 in shape else 1 + sum((n - 1) * step for n, step in zip(shape, strides))
    size = max(offset + extent, room)
    if between is None:
        flat = torch.randn(size).mul_(scale)
    elif dtype.is_floating_point:
        flat = torch.empty(size, dtype=torch.float64).uniform_(*between)
    else:
        flat = torch.randint(between[0], between[1] + 1, (size,))
    if ends:
        flat[offset], flat[offset + extent - 1] = between
    result = flat.to(device, dtype).as_strided(shape, strides, offset)
    if values is not None:
        sizes = [n if step else 1 for n, step in zip(shape, strides)]
        result.as_strided(sizes, strides).copy_(torch.tensor(values).view(sizes))
    return result
'''


@dataclass(frozen=True)
class Input:
    """A tensor of an exported call, and the Python source that makes it."""

    name: str
    spec: TensorSpec
    source: str  # the expression that makes it
    values: Tensor | None  # valid ones, if normal values will not do and they are few enough
    is_normal: bool  # whether its values are drawn from a standard normal


class CallSource:
    """`inputs` are made first. Then `body` computes `result` from them."""

    def __init__(self, signature: Signature, as_logged: bool = False, as_problem: bool = False):
        """With `as_logged`, integers follow the log even where they are not valid.

        With `as_problem`, sizes are read from the inputs, and attention names no backend.
        """
        if is_launch(signature.op):
            raise NotExpressible("a launch needs its kernel, which a log does not hold")
        if any(tensor.layout != "strided" for tensor in signature.input_tensors):
            raise NotExpressible("the script makes only dense tensors")
        op = checked_op(signature)
        # Most calls take any values, and making their inputs would be most of an export's time.
        self._surveyed: dict[int, Tensor] = {}
        if not as_logged and (as_problem or rules_for(signature.op)):
            self._surveyed = _survey(signature)
        self._as_logged = as_logged
        self._device = None if signature.host_side else signature.device
        self.inputs: list[Input] = []
        self.imports = ["import torchvision"] if signature.op.startswith("torchvision.") else []
        self.body: list[str] = []
        self._as_problem, self._signature = as_problem, signature
        if signature.region is None:
            texts = {name: self._text(value) for name, value in signature.inputs}
            self.result = self._call(op, texts)
            return
        for name, value in signature.inputs:
            if isinstance(value, TensorSpec):
                self._add_input(identifier(name), value, name in signature.region.weights)
            elif any(tensors_in(value)):
                self.body.append(f"{identifier(name)} = {self._text(value)}")
        self.body += [f"{step.result} = {self._step(step)}" for step in signature.region.steps]
        self.result = signature.region.steps[-1].result

    def _step(self, step: Step) -> str:
        args = list(map(self._text if step.function == PICK else self._size, step.args))
        kwargs = {name: self._text(value) for name, value in step.kwargs}
        if step.function == PICK:
            return f"{args[0]}[{args[1]}]"
        if step.function == PACK:
            return f"({', '.join(args)},)"
        if step.function not in STEP_FUNCTIONS:
            op = resolve_op(step.function)
            names = [parameter.name for parameter in internals.parameters(op)]
            assert self._signature.region is not None
            picks = (s.args for s in self._signature.region.steps if s.function == PICK)
            needs_more = any(args[0] == variable(step.result) and args[1] for args in picks)
            texts = dict(zip(names, args, strict=False), **kwargs)
            return self._call(op, texts, needs_more)
        owner, _, method = STEP_FUNCTIONS[step.function].partition(".")
        if owner == "Tensor":
            return f"{args[0]}.{method}({_argument_list(args[1:], kwargs)})"
        return f"torch.{STEP_FUNCTIONS[step.function]}({_argument_list(args, kwargs)})"

    def _call(self, op: Any, texts: dict[str, str], needs_more: bool = False) -> str:
        """`needs_more` says that results after the first are used."""
        if self._as_problem and str(op) == "aten.histc.default":  # only a GPU counts integers
            values, *others = texts.values()
            return f"torch.histc({', '.join([f'{values}.float()', *others])}).to({values}.dtype)"
        if not self._as_problem or needs_more or str(op) not in _PLAIN_ATTENTION:
            return f"torch.ops.{op}({_argument_list(*internals.split_arguments(op, texts))})"
        options: dict[str, str] = {
            name: texts[name] for name in ("dropout_p", "is_causal", "scale") if name in texts
        }
        options["attn_mask"] = texts.get("attn_bias") or texts.get("attn_mask") or "None"
        operands = [texts[name] for name in ("query", "key", "value")]
        options["enable_gqa"] = f"{operands[0]}.size(1) != {operands[1]}.size(1)"
        function = "torch.nn.functional.scaled_dot_product_attention"
        return f"({function}({_argument_list(operands, options)}),)"

    def _size(self, size: Value) -> str:
        """So that a problem's answer can be checked on smaller inputs too."""
        if self._as_problem and type(size) is int and size > _LONGEST_AXIS_NUMBER:
            for tensor in self.inputs:
                if size in tensor.spec.shape:
                    return f"{tensor.name}.size({tensor.spec.shape.index(size)})"
            for tensor in self.inputs:
                if 2 * size in tensor.spec.shape:
                    return f"{tensor.name}.size({tensor.spec.shape.index(2 * size)}) // 2"
        return self._text(size)

    def _text(self, value: Value) -> str:
        match value:
            case TensorSpec():
                return self._add_input(f"t{len(self.inputs)}", value)
            case tuple():
                return f"[{', '.join(map(self._size, value))}]"
            case Symbol("variable", name):
                return identifier(name)
            case Symbol("device", device):
                return "DEVICE" if device == self._device else repr(device)
            case Symbol():
                return str(value)
            case float() if not math.isfinite(value):
                return f"float({str(value)!r})"
            case complex():
                return f"complex({self._text(value.real)}, {self._text(value.imag)})"
            case None | bool() | int() | float() | str():
                return repr(value)
        return "None"  # a generator: any other object has already been refused

    def _add_input(self, name: str, spec: TensorSpec, is_weight: bool = False) -> str:
        built, values = self._surveyed.get(len(self.inputs)), self._value_options(spec, is_weight)
        if spec.same_as is None:
            source = self._tensor(spec, values)
        else:
            source = self.inputs[spec.same_as].name
        known = built if values.keys() - {"scale"} else None
        self.inputs.append(Input(name, spec, source, known, not values))
        return name

    def _value_options(self, spec: TensorSpec, is_weight: bool) -> dict[str, Any]:
        if is_weight and (scale := weight_scale(spec)) != 1:
            return {"scale": float(f"{scale:.3g}")}
        if (built := self._surveyed.get(len(self.inputs))) is not None:
            return _values(distinct_part(built))
        if spec.summary is not None:
            return _logged_values(spec)
        if not spec.is_floating and not spec.dtype.startswith("c"):
            if self._as_logged or spec.dtype == "b8":
                return {"between": (0, 1)}
            # 0 is any index, but a call without rules may divide by it.
            return {"between": (0, 0) if rules_for(self._signature.op) else SMALL_INTEGERS}
        return {}

    def _tensor(self, spec: TensorSpec, values: dict[str, Any]) -> str:
        options: dict[str, Any] = {"offset": spec.offset // spec.itemsize or None}
        options["device"] = spec.device if spec.device != self._device else None
        stored = 0 if self.inputs else storage_reached(self._signature)
        options["room"] = stored if stored > spec.extent + (options["offset"] or 0) else None
        options |= values
        given = "".join(
            f", {name}={value!r}" for name, value in options.items() if value is not None
        )
        return f"tensor({spec.shape}, {spec.strides}, torch.{spec.torch_dtype}{given})"


def identifier(name: str) -> str:
    """A variable for a region's input, whose name may be any attribute of a module."""
    is_taken = keyword.iskeyword(name) or name in ("self", "torch", "tensor", "DEVICE")
    return f"_{name}" if is_taken or not name.isidentifier() else name


def _argument_list(args: list[str], kwargs: dict[str, str]) -> str:
    return ", ".join([*args, *(f"{name}={text}" for name, text in kwargs.items())])


def _survey(signature: Signature) -> dict[int, Tensor]:
    """Real inputs, by their places, to tell which values are valid.

    Floats are made only for a small call's rules.
    """
    integers = sum(spec.extent for spec in signature.input_tensors if not spec.is_floating)
    call = None
    if integers > _SURVEYED_INTEGERS:
        return {}
    if signature.footprint <= _SURVEYED_BYTES and rules_for(signature.op):
        call = rebuild(signature, "cpu", fills=dict.fromkeys(signature.arguments, _REPEATING))
    elif integers:
        # It fails if the integers follow from the floats, as pooling's indices do.
        with contextlib.suppress(InvalidInputs):
            call = rebuild(signature, "cpu", floats_on_meta=True)
    tensors = leaves(Tensor, call.arguments) if call else []
    return {place: tensor for place, tensor in enumerate(tensors) if not tensor.is_meta}


@functools.lru_cache(maxsize=128)
def _logged_values(spec: TensorSpec) -> dict[str, Any]:
    """Values that follow the summary, and so have both of its extremes."""
    assert spec.summary is not None
    is_in_order = spec.summary.ascending and len(spec.shape) == 1
    if spec.extent > (_SURVEYED_INTEGERS if is_in_order else _LITERAL_ELEMENTS):
        return {"between": (spec.summary.low, spec.summary.high), "ends": True}
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return _values(distinct_part(make_tensor(spec, torch.device("cpu"))))


def _values(tensor: Tensor) -> dict[str, Any]:
    if tensor.is_complex() or tensor.numel() == 0:
        return {}
    if tensor.is_floating_point():
        low, high = map(float, tensor.flatten()[:_LITERAL_ELEMENTS].double().aminmax())
        return {"between": (round(low, 3), round(high, 3))} if low >= 0 else {}
    numbers = tensor.to(torch.int64).flatten()
    if len(numbers) <= _LITERAL_ELEMENTS or (tensor.dim() == 1 and (numbers.diff() >= 0).all()):
        return {"values": numbers.tolist()}
    low, high = map(int, numbers.aminmax())
    return {"between": (max(low, min(high, 0)), high)}
