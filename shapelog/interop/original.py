"""The original ShapeLog's pickle: `{op: Counter({"input:f32[2,10]|dim:1->f32[2,10]": calls})}`."""

import collections
import io
import pickle
import pickletools
import re
from typing import Any

from shapelog._torch import internals
from shapelog.core.run import Entry
from shapelog.core.signature import DTYPES, Opaque, TensorSpec, Value, contiguous_strides
from shapelog.interop.binding import bind
from shapelog.interop.literals import device_symbol, parse_literal
from shapelog.interop.source import BadItem, Parsed, expect
from shapelog.rebuild.resolve import find_op

_TENSOR = re.compile(r"(\w*)\[([\d,]*)\]")
_ON_CUDA = re.compile(r"device:cuda|cudnn|native_dropout|_thnn_fused|(flash|efficient)_attention\.")
_ALLOWED = {"defaultdict": collections.defaultdict, "Counter": collections.Counter}
# What Python's unpickler raises on damaged data.
_UNPICKLING_ERRORS = (
    *(pickle.UnpicklingError, EOFError, AttributeError),
    *(LookupError, TypeError, OverflowError),
)


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module != "collections" or name not in _ALLOWED:
            raise ValueError(f"the pickle names {module}.{name}, and a ShapeLog holds only counts")
        return _ALLOWED[name]


def _unpickle(data: bytes) -> Any:
    try:
        # A dry run first: the unpickler allocates whatever a damaged length or memo index says.
        for opcode, argument, _ in pickletools.genops(data):
            sized = opcode.name in ("FRAME", "PUT", "BINPUT", "LONG_BINPUT")
            if sized and argument > len(data):  # type: ignore[operator]
                raise ValueError("the pickle is cut short or damaged")
            if opcode.name.startswith(("TUPLE2", "TUPLE3", "FROZENSET", "EMPTY_SET", "DUP")):
                raise ValueError("the pickle holds more than counts of strings")
        return _Unpickler(io.BytesIO(data)).load()
    except _UNPICKLING_ERRORS as error:
        raise ValueError(f"the pickle is damaged: {error}") from error


def read(data: bytes) -> Parsed:
    logs = _unpickle(data)
    if not isinstance(logs, dict) or not all(isinstance(calls, dict) for calls in logs.values()):
        raise ValueError("the pickle is not a ShapeLog's mapping of ops to counts")
    calls = [(op, text, count) for op, counts in logs.items() for text, count in counts.items()]
    # It has no devices, so go by whether anything in it exists only on a GPU.
    device = "cuda" if any(_ON_CUDA.search(f"{op} {text}") for op, text, _ in calls) else "cpu"
    entries = []
    for number, (op, text, count) in enumerate(calls, start=1):
        try:
            reader = _Reader(expect(op, str, "its op"), device)
            entries.append(reader.entry(expect(text, str, "its signature"), count))
        except ValueError as error:
            raise BadItem(f"call {number}", error) from error
    return Parsed("shapelog-pickle", entries, ("aliasing", "device", "strides"))


class _Reader:
    """The text does not mark what is a tensor, so the op's schema has to say."""

    def __init__(self, op_name: str, device: str) -> None:
        self.op_name, self.device = op_name, device
        op = find_op(op_name)
        self.types = {p.name: p.type for p in internals.parameters(op)} if op else {}
        self.caveats: set[str] = set()

    def entry(self, text: str, count: int) -> Entry:
        inputs, arrow, result = text.rpartition("->")
        if not arrow:
            raise ValueError(f"{text[:60]!r} has no `->`")
        kwargs = {}
        for pair in filter(None, re.split(r"\|(?=\w+:)", inputs)):
            name, colon, value = pair.partition(":")
            if not colon:
                raise ValueError(f"{pair[:60]!r} is not `name:value`")
            name = "self" if name == "input" and "self" in self.types else name
            name = "from" if name == "from_" else name
            kwargs[name] = self.value(value, self.types.get(name, "Tensor"))
        outputs = self.value(result, "Tensor")
        if not result.startswith("("):
            outputs = () if outputs is None else (outputs,)
        outputs = expect(outputs, tuple, "its result")
        kept = tuple(Opaque(type(x).__name__) if isinstance(x, int | float) else x for x in outputs)
        return bind(self.op_name, (), kwargs, count, kept, caveats=self.caveats)

    def value(self, text: str, kind: str) -> Value:
        if text == "None":
            return None
        if "Tensor" in kind and _TENSOR.fullmatch(text) and (text != "[]" or "List" not in kind):
            return self.tensors(text)
        if "Device" in kind:
            return device_symbol(text)
        if kind in ("str", "Optional[str]"):
            return text
        if text.startswith("<"):
            qualified_name = text.strip("<>").partition(" ")[0]
            return Opaque(qualified_name.rpartition(".")[2])
        literal = parse_literal(text, {})
        return self.tensors(literal) if "Tensor" in kind else literal

    def tensors(self, value: Value) -> Value:
        if isinstance(value, tuple):
            return tuple(map(self.tensors, value))
        if not isinstance(value, str) or not (match := _TENSOR.fullmatch(value)):
            return value
        if not match[1]:  # recorded with `with_type=False`
            self.caveats.add("dtypes")
        elif match[1] not in DTYPES:
            raise ValueError(f"unknown dtype {match[1]!r}")
        shape = tuple(int(size) for size in match[2].split(",") if size)
        return TensorSpec(shape, match[1] or "f32", contiguous_strides(shape), self.device)
