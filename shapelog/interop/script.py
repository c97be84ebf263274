"""A standalone script that makes the calls with torch alone, for bug reports."""

import contextlib
import re
from collections.abc import Iterable
from pathlib import Path

import torch

from shapelog.core.caveats import Caveat
from shapelog.core.ops.regions import PACK, is_backward
from shapelog.core.signature import Signature
from shapelog.core.signature.region import GRAD_OUTPUT
from shapelog.interop.torch_source import TENSOR_FUNCTION, CallSource, identifier
from shapelog.query.calls import CallStats

_HEAD = '''"""Operator calls exported by shapelog. Usage: python THIS_FILE [cuda|cpu]"""

import sys

import torch

DEVICE = sys.argv[1] if len(sys.argv) > 1 else "cuda" if torch.cuda.is_available() else "cpu"


'''
_TAIL = """

if __name__ == "__main__":
    for call in [{calls}]:
        torch.manual_seed(0)
        result = call()
        if DEVICE == "cuda":
            torch.cuda.synchronize()
        results = result if isinstance(result, (list, tuple)) else [result]
        print(call.__name__, [tuple(r.shape) for r in results if isinstance(r, torch.Tensor)])
"""


def convert(stats: CallStats) -> str:
    signature = stats.signature
    # Making a failed call's inputs valid could mend the very fault that is to be reproduced.
    call = CallSource(signature, as_logged=Caveat.FAILED in stats.caveats)
    lines = [*call.imports, *(f"{tensor.name} = {tensor.source}" for tensor in call.inputs)]
    result = call.result
    if signature.region is not None and is_backward(signature):
        names = list(map(identifier, signature.region.requires_grad))
        result += "[0]" if signature.region.steps[-1].function == PACK else ""
        lines += [f"{name}.requires_grad_()" for name in names]
        result = f"torch.autograd.grad({result}, [{', '.join(names)}], {GRAD_OUTPUT})"
    lines += [*call.body, f"return {result}"]
    header = f"\n\ndef {_function_name(signature)}():  # {stats.count} calls\n"
    return header + "".join(f"    {line}\n" for line in lines)


def _function_name(signature: Signature) -> str:
    """Calls that differ in their mask share an id."""
    return re.sub(r"\W", "_", f"call_{signature.id} {signature.mask or ''}".strip())


def write(path: Path, items: Iterable[tuple[CallStats, str]]) -> None:
    names = []
    with path.open("w", encoding="utf-8") as script, contextlib.ExitStack() as stack:
        # Items are made as they are taken, from tensors too small to share between threads.
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1)
        script.write(_HEAD + TENSOR_FUNCTION)
        for stats, function in items:
            script.write(function)
            names.append(_function_name(stats.signature))
        script.write(_TAIL.format(calls=", ".join(names)))
