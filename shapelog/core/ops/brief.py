"""A signature in a few words, in its field's terms."""

import functools
import re
from typing import Any

from shapelog.core.ops.cost import family_sizes
from shapelog.core.ops.families import family_record
from shapelog.core.ops.names import packet_of
from shapelog.core.signature import Signature

SHORT_ID = 8  # digits of an id that tables show, and that OPS accepts
_MOST_TENSORS = 3


@functools.cache
def short_op(op: str) -> str:
    """`aten._scaled_dot_product_flash_attention_backward.default` gives `flash_bwd`."""
    name = packet_of(op).removeprefix("aten.")
    for long, short in family_record(op).abbreviations.items():
        name = name.replace(long, short)
    return name


def size_cells(signature: Signature) -> dict[str, Any]:
    """Table cells by header. Empty for a call whose family has no named sizes for it."""
    columns, sizes = family_record(signature.op).columns, family_sizes(signature)
    return columns.cells(sizes) if columns and sizes else {}


def main_dtype(signature: Signature) -> str:
    """The dtype by which a call is known."""
    tensors = (*signature.input_tensors, *signature.output_tensors)
    candidates = [tensor for tensor in tensors if tensor.is_floating] or tensors
    return candidates[0].dtype if candidates else ""


def brief(signature: Signature) -> str:
    """`2048x768x3072 NT bf16`, or for most ops their tensors."""
    columns, cells = family_record(signature.op).columns, size_cells(signature)
    if columns and cells:
        return f"{columns.brief(cells)} {main_dtype(signature)}"
    tensors = signature.input_tensors or signature.output_tensors
    words = [f"{t.dtype}[{','.join(map(str, t.shape))}]" for t in tensors[:_MOST_TENSORS]]
    if len(tensors) > _MOST_TENSORS:
        words.append(f"+{len(tensors) - _MOST_TENSORS}")
    return " ".join(words)


def some_models(models: list[str], most: int = 1) -> str:
    """The first of these models, and how many others there are."""
    text = ", ".join(models[:most])
    return f"{text} +{len(models) - most}" if len(models) > most else text


def problem_name(signature: Signature) -> str:
    """What an exported call is known by, such as `mm_5cc433e2`."""
    return as_word(f"{short_op(signature.op)} {signature.id[:SHORT_ID]} {signature.mask or ''}")


def as_word(text: str) -> str:
    """Fit for a file's name, and for Python source."""
    return re.sub(r"[^A-Za-z0-9]+", "_", text).strip("_")
