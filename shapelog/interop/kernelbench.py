"""KernelBench's problem files, each with a `Model`, `get_inputs` and `get_init_inputs`."""

from shapelog.core.ops.brief import as_word, main_dtype, problem_name
from shapelog.core.ops.regions import is_backward
from shapelog.core.signature import Value, tensors_in
from shapelog.interop.source import NotExpressible
from shapelog.interop.torch_source import TENSOR_FUNCTION, CallSource, Input
from shapelog.query.calls import CallStats

_PROBLEM = '''import torch
import torch.nn as nn

DEVICE = "cpu"  # KernelBench moves the inputs and the model to its GPU


{tensor_function}

class Model(nn.Module):
    """{title}"""

    def __init__(self):
        super().__init__()
{buffers}
    def forward({parameters}):
{body}

def get_inputs():
{inputs}

def get_init_inputs():
    return []
'''


def convert(stats: CallStats) -> str:
    signature = stats.signature
    if is_backward(signature):
        raise NotExpressible("a KernelBench problem has no backward pass")
    if not signature.input_tensors or not signature.output_tensors:
        raise NotExpressible("a KernelBench problem takes and returns tensors")
    call, dtype = CallSource(signature, as_problem=True), main_dtype(signature)
    # KernelBench casts every input to one float dtype. It leaves a model's integer buffers alone.
    buffers = [t for t in call.inputs if not t.spec.is_floating and t.spec.same_as is None]
    inputs = [t for t in call.inputs if t.spec.is_floating and t.spec.same_as is None]
    has_mixed_floats = len({tensor.spec.dtype for tensor in inputs}) > 1
    body = [
        *call.imports,
        *(f"{tensor.name} = self.{tensor.name}" for tensor in buffers),
        *(_cast_back(tensor) for tensor in inputs if has_mixed_floats),
        *(f"{t.name} = {t.source}" for t in call.inputs if t.spec.same_as is not None),
        *call.body,
    ]
    if "DEVICE" in "".join([*call.body, call.result]):
        body.insert(-len(call.body) or len(body), f"DEVICE = {call.inputs[0].name}.device")
    body.append(f"return {call.result}{_first_tensor(signature.outputs)}")
    registered = [f"self.register_buffer({t.name!r}, {t.source})" for t in buffers]
    made = [f"{tensor.name} = {tensor.source}" for tensor in inputs]
    name = problem_name(signature)
    source = "a simulated run" if stats.simulated else "a run"
    return _PROBLEM.format(
        tensor_function=TENSOR_FUNCTION,
        title=f"{name}, which shapelog logged in {source} with {as_word(dtype)} inputs.",
        buffers=_indented(registered, 2),
        parameters=", ".join(["self", *(tensor.name for tensor in inputs)]),
        body=_indented(body, 2),
        inputs=_indented([*made, f"return [{', '.join(t.name for t in inputs)}]"], 1),
    )


def _first_tensor(outputs: tuple[Value, ...]) -> str:
    """The indices that pick it from a call's results, since KernelBench compares one tensor."""
    place = next(place for place, output in enumerate(outputs) if any(tensors_in(output)))
    indices = f"[{place}]" if len(outputs) > 1 else ""
    return f"{indices}[0]" if isinstance(outputs[place], tuple) else indices


def _cast_back(tensor: Input) -> str:
    return f"{tensor.name} = {tensor.name}.to(torch.{tensor.spec.torch_dtype})"


def _indented(lines: list[str], levels: int) -> str:
    return "".join(f"{'    ' * levels}{line}\n" for line in lines)


def files(number: int, stats: CallStats, problem: str) -> dict[str, str]:
    """KernelBench takes the number before the first underscore as the problem's id."""
    return {f"{number}_{problem_name(stats.signature)}.py": problem}
