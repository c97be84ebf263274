"""The work of one of Inductor's kernels, from its source and its arguments."""

import functools
import math
import re
from collections import Counter
from collections.abc import Callable
from typing import Any

from torch import Tensor

from shapelog._torch.inductor import KernelCall
from shapelog._torch.tensors import distinct_part

_ACCESS = re.compile(r"tl\.(load|store|atomic_\w+)\((\w+) \+ \((.*?)\), ")
_OPERATION = re.compile(r"^\s+tmp\d+ = (?!tl\.(full|broadcast_to)|[-\d.e]+$)", re.MULTILINE)
_NUMEL = re.compile(r"([xyz]|r\d*_?)numel")
_BLOCK_COUNTS = ("arg_KV_NUM_BLKS", "arg_FULL_KV_NUM_BLKS")


def launch_costs(call: KernelCall, peek: Any) -> dict[str, Any]:
    """As the column `user_costs` holds them. `peek` reads a tensor's values, or is None."""
    if call.only_streams:
        return _streaming(call) if call.source else {}
    size = functools.partial(_constant, call)
    if size("Q_LEN") and size("KV_LEN"):
        return _flex_attention(call, size, peek)
    if "arg_X" in call.arguments and "arg_W" in call.arguments:
        weight, output = call.arguments["arg_W"], call.arguments[call.written[-1]]
        return {"flops": 2 * output.numel() * math.prod(weight.shape[1:])}
    if "_tem_" in call.name and size("M") and size("N") and size("K"):
        return {"flops": 2 * max(call.arguments[call.written[-1]].numel(), 1) * size("K")}
    return {}


def _constant(call: KernelCall, name: str) -> int:
    """A size that a template's source states, as a product of numbers and arguments. Else 0."""
    found = re.search(rf"^\s+{name} ?(?:: tl.constexpr )?= ([\w*]+)$", call.source, re.MULTILINE)
    factors = found[1].split("*") if found else ["0"]
    return math.prod(int(f) if f.isdecimal() else call.arguments.get(f, 0) for f in factors)


def _streaming(call: KernelCall) -> dict[str, Any]:
    """Each distinct access reaches an element for each of the kernel's, or else all of a tensor."""
    numels = [size for name, size in call.arguments.items() if _NUMEL.fullmatch(name)]
    elements = math.prod(numels) if numels else math.inf
    accesses = Counter((kind, name) for kind, name, _ in set(_ACCESS.findall(call.source)))
    moved = 0.0
    for name, tensor in call.arguments.items():
        if isinstance(tensor, Tensor):
            reaches = [count * elements for (_, own), count in accesses.items() if own == name]
            size = distinct_part(tensor).numel()
            moved += sum(min(size, reach) for reach in reaches or [size]) * tensor.itemsize
    operations = len(_OPERATION.findall(call.source))
    work = {"elements": elements, "operations": operations} if numels else {}
    return {"bytes": int(moved), **work}


def _flex_attention(call: KernelCall, size: Callable[[str], int], peek: Any) -> dict[str, Any]:
    """Its FLOPs are those of the blocks that its mask keeps, or of all if that is unknown."""
    kept, sharing = 1.0, size("GQA_SHARED_HEADS") or 1
    counts = [call.arguments[name] for name in _BLOCK_COUNTS if name in call.arguments]
    known = [peek and peek(tensor) for tensor in counts if tensor.numel()]
    if known and all(isinstance(values, Tensor) for values in known):
        blocks = counts[0].numel() * math.ceil(size("KV_LEN") / size("SPARSE_KV_BLOCK_SIZE"))
        kept = sum(int(values.sum()) for values in known) / blocks
    heads = size("HQ") or size("HKV") * sharing
    sizes = {"batch": size("ZQ") or size("Z"), "heads": heads}
    sizes |= {"q_len": size("Q_LEN"), "kv_len": size("KV_LEN")}
    widths = {"head_dim": size("QK_HEAD_DIM"), "head_dim_v": size("V_HEAD_DIM")}
    passes = 2.5 if "_backward" in call.name and "arg_DELTA" in call.arguments else 1
    flops = 2 * passes * kept * math.prod(sizes.values()) * sum(widths.values())
    return {"flops": round(flops), **sizes, **widths, "kv_heads": heads // sharing}
