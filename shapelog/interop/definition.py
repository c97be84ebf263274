"""A call as a definition with a workload, in the form that flashinfer-bench began."""

import json
import uuid
from collections.abc import Collection
from typing import Any

from shapelog.core.ops import family_of
from shapelog.core.ops.brief import problem_name
from shapelog.core.ops.regions import is_backward
from shapelog.core.signature import TensorSpec
from shapelog.interop.source import NotExpressible
from shapelog.interop.torch_source import CallSource
from shapelog.query.calls import CallStats

DTYPES = ("bf16", "f16", "f32", "f8e4m3fn", "f8e5m2", "i64", "i32", "i16", "i8", "b8")


class Definition:
    """Its inputs are contiguous, so each is declared in its memory's order, and `run` turns it."""

    def __init__(self, stats: CallStats, dtypes: Collection[str] = DTYPES) -> None:
        signature = stats.signature
        if is_backward(signature):
            raise NotExpressible("a definition has no backward pass")
        if not signature.input_tensors or not signature.output_tensors:
            raise NotExpressible("a definition takes and returns tensors")
        call = CallSource(signature, as_problem=True)
        self.name, self._dtypes = problem_name(signature), dtypes
        self.inputs = [tensor for tensor in call.inputs if tensor.spec.same_as is None]
        self._axes: dict[int, str] = {}
        results = _results(signature.outputs, "result")
        if family_of(signature.op) == "sdpa" and "backward" not in signature.op:
            results = dict([next(iter(results.items()))])
        body = [
            *call.imports,
            *filter(None, (_as_logged(tensor.name, tensor.spec) for tensor in self.inputs)),
            *(f"{t.name} = {t.source}" for t in call.inputs if t.spec.same_as is not None),
            *call.body,
            f"result = {call.result}",
            f"return {', '.join(results)}",
        ]
        if any("DEVICE" in line for line in body):
            body.insert(0, f"DEVICE = {self.inputs[0].name}.device")
        header = f"@torch.no_grad()\ndef run({', '.join(t.name for t in self.inputs)}):"
        source = "a simulated run" if stats.simulated else "a run"
        inputs = {t.name: self._tensor(stored_shape(t.spec), t.spec) for t in self.inputs}
        outputs = [self._tensor(spec.shape, spec) for spec in results.values()]
        self.fields: dict[str, Any] = {
            "name": self.name,
            "op_type": family_of(signature.op),
            "description": f"{signature.op} of {', '.join(stats.models)}, as logged in {source}.",
            "axes": {name: {"type": "const", "value": size} for size, name in self._axes.items()},
            "inputs": inputs,
            "outputs": {f"output_{place}": output for place, output in enumerate(outputs)},
            "reference": "import torch\n\n\n" + "\n    ".join([header, *body]) + "\n",
        }

    def _tensor(self, shape: tuple[int, ...], spec: TensorSpec) -> dict[str, Any]:
        if spec.dtype not in self._dtypes:
            raise NotExpressible(f"the format has no dtype {spec.torch_dtype}")
        axes = [self._axes.setdefault(size, f"axis_{len(self._axes)}") for size in shape]
        return {"shape": axes, "dtype": spec.torch_dtype}

    def text(self) -> str:
        return json.dumps(self.fields, indent=2) + "\n"

    def workload(self, inputs: dict[str, dict[str, str]]) -> dict[str, Any]:
        return {
            "uuid": str(uuid.uuid5(uuid.NAMESPACE_OID, self.name)),
            "axes": {},
            "inputs": inputs,
        }


def memory_order(spec: TensorSpec) -> list[int]:
    """Its dimensions, from the slowest to the fastest. Broadcast ones come first."""
    strides = spec.strides or ()
    if spec.is_contiguous:
        return list(range(len(strides)))
    return sorted(range(len(strides)), key=lambda dim: (bool(strides[dim]), -strides[dim]))


def stored_shape(spec: TensorSpec) -> tuple[int, ...]:
    """In its memory's order, and without what is only broadcast."""
    strides = spec.strides or ()
    return tuple(spec.shape[d] if strides[d] else min(spec.shape[d], 1) for d in memory_order(spec))


def _as_logged(name: str, spec: TensorSpec) -> str | None:
    order, view = memory_order(spec), ""
    if order != sorted(order):
        view += f".permute({', '.join(str(order.index(dim)) for dim in range(len(order)))})"
    if sorted(stored_shape(spec)) != sorted(spec.shape):
        view += f".expand({', '.join(map(str, spec.shape))})"
    return f"{name} = {name}{view}" if view else None


def _results(outputs: Any, name: str) -> dict[str, TensorSpec]:
    """Each tensor that has elements, by the expression that picks it from `name`."""

    def picks(value: Any, text: str) -> dict[str, TensorSpec]:
        if isinstance(value, tuple):
            items = (picks(item, f"{text}[{place}]") for place, item in enumerate(value))
            return {key: spec for found in items for key, spec in found.items()}
        return {text: value} if isinstance(value, TensorSpec) and value.numel else {}

    if not (found := picks(outputs[0] if len(outputs) == 1 else outputs, name)):
        raise NotExpressible("its results have no elements")
    return found
