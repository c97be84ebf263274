"""Problems of SOL-ExecBench: a folder for each, with its definition and its workload."""

import json

from shapelog.interop.definition import DTYPES, Definition, memory_order, stored_shape
from shapelog.interop.torch_source import TENSOR_FUNCTION, Input
from shapelog.query.calls import CallStats

_INPUTS = """

DEVICE = "cpu"


{tensor_function}

def get_inputs(axes, device):
    inputs = {{
{items}    }}
    return {{name: values.contiguous().to(device) for name, values in inputs.items()}}
"""


def convert(stats: CallStats) -> Definition:
    """Inputs that cannot all be random come from a function beside the reference."""
    definition = Definition(stats, (*DTYPES, "f64", "f4e2m1fnx2"))
    if not all(tensor.is_normal for tensor in definition.inputs):
        items = "".join(f"        {t.name!r}: {_stored(t)},\n" for t in definition.inputs)
        definition.fields["reference"] += _INPUTS.format(
            tensor_function=TENSOR_FUNCTION, items=items
        )
        definition.fields["custom_inputs_entrypoint"] = "get_inputs"
    return definition


def _stored(tensor: Input) -> str:
    if tensor.spec.is_contiguous:
        return tensor.source
    kept = ", ".join(f":{size}" for size in stored_shape(tensor.spec))
    return f"{tensor.source}.permute({memory_order(tensor.spec)})[{kept}]"


def files(number: int, stats: CallStats, definition: Definition) -> dict[str, str]:
    kind = "custom" if "custom_inputs_entrypoint" in definition.fields else "random"
    workload = definition.workload({tensor.name: {"type": kind} for tensor in definition.inputs})
    folder = f"{number:03}_{definition.name}"
    return {
        f"{folder}/definition.json": definition.text(),
        f"{folder}/workload.jsonl": json.dumps(workload) + "\n",
        f"{folder}/reference.py": definition.fields["reference"],
    }
