"""A data set of flashinfer-bench: definitions, workloads, and the inputs that cannot be random."""

import json

import safetensors.torch

from shapelog._torch.tensors import distinct_part
from shapelog.interop.definition import Definition, memory_order
from shapelog.interop.source import NotExpressible
from shapelog.query.calls import CallStats


def convert(stats: CallStats) -> Definition:
    definition = Definition(stats)
    if any(t.values is None and not t.spec.is_floating for t in definition.inputs):
        raise NotExpressible("random integers would not be valid, and these are too many to store")
    return definition


def files(number: int, stats: CallStats, definition: Definition) -> dict[str, str | bytes]:
    place = f"{definition.fields['op_type']}/{definition.name}"
    blob = f"blob/workloads/{place}.safetensors"
    stored = {
        tensor.name: distinct_part(tensor.values).permute(memory_order(tensor.spec)).contiguous()
        for tensor in definition.inputs
        if tensor.values is not None
    }
    inputs = {tensor.name: {"type": "random"} for tensor in definition.inputs}
    inputs |= {name: {"type": "safetensors", "path": blob, "tensor_key": name} for name in stored}
    trace = {"definition": definition.name, "workload": definition.workload(inputs)}
    return {
        f"definitions/{place}.json": definition.text(),
        f"workloads/{place}.jsonl": json.dumps(trace) + "\n",
        **({blob: safetensors.torch.save(stored)} if stored else {}),
    }
