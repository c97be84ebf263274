"""The signature of one operator call."""

import hashlib
import json
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from shapelog.core.signature import codec
from shapelog.core.signature.region import Region
from shapelog.core.signature.values import TensorSpec, Value, tensors_in, to_text

PHASES = ("forward", "backward", "optimizer")


@dataclass(frozen=True, eq=False, repr=False)
class Signature:
    """An op with its arguments and outputs. Two are equal when their ids and masks are."""

    op: str  # aten.mm.default
    inputs: tuple[tuple[str, Value], ...]  # in the schema's order, defaults filled in
    outputs: tuple[Value, ...] = ()
    any_floats: bool = False  # floats do not count towards the id: an optimizer's change each step
    host_side: bool = False  # a CPU call of a run on a GPU; known from the run, so not stored
    region: Region | None = None  # if `op` is a region
    in_training: bool = False  # a forward call of a run that has a backward pass; not stored either

    @cached_property
    def id(self) -> str:
        inputs = [[name, codec.canonical(value, self.any_floats)] for name, value in self.inputs]
        identity: list[Any] = [self.op, inputs]
        if self.region is not None:
            identity.append(self.region.canonical())
        return hashlib.sha256(_dumps(identity).encode()).hexdigest()[:16]

    @cached_property
    def members(self) -> tuple["Signature", ...]:
        """The calls that a region is made of, apart from views."""
        members = self.region.members if self.region else ()
        return tuple(Signature.parse(op, args) for op, args in members)

    @cached_property
    def mask(self) -> str | None:
        """The kind of its attention mask, such as `causal window 1024`. It is no part of the id."""
        specs = (value for _, value in self.inputs if isinstance(value, TensorSpec))
        return next((str(spec.mask) for spec in specs if spec.mask is not None), None)

    @property
    def arguments(self) -> dict[str, Any]:
        return dict(self.inputs)

    @cached_property
    def input_tensors(self) -> tuple[TensorSpec, ...]:
        return tuple(tensors_in(tuple(value for _, value in self.inputs)))

    @property
    def output_tensors(self) -> tuple[TensorSpec, ...]:
        return tuple(tensors_in(self.outputs))

    @property
    def footprint(self) -> int:
        """The bytes that its inputs and outputs take in memory."""
        tensors = (*self.input_tensors, *self.output_tensors)
        return sum(t.extent * t.itemsize for t in tensors if t.same_as is None)

    @property
    def device(self) -> str:
        """Where it ran. A call on a GPU may take some CPU tensors too."""
        devices = (tensor.device for tensor in (*self.input_tensors, *self.output_tensors))
        return next((device for device in devices if device != "cpu"), "cpu")

    @property
    def is_meta(self) -> bool:
        """Whether it has a tensor without memory, so that it runs no kernel."""
        return any(t.device == "meta" for t in (*self.input_tensors, *self.output_tensors))

    def to_json(self) -> str:
        document = {
            "inputs": {name: codec.encode(value) for name, value in self.inputs},
            "outputs": codec.encode(self.outputs),
        }
        if self.region is not None:
            document["pattern"] = self.region.encode()
        return _dumps({**document, "any_floats": True} if self.any_floats else document)

    @classmethod
    def parse(cls, op: str, text: str) -> "Signature":
        """The inverse of `to_json`. Raises ValueError on anything that it cannot have written."""
        try:
            document = json.loads(text, parse_constant=_refuse)
            inputs = tuple((name, codec.decode(data)) for name, data in document["inputs"].items())
            outputs = tuple(map(codec.decode, document["outputs"]))
            region = Region.decode(document["pattern"]) if "pattern" in document else None
        except (TypeError, KeyError, AttributeError, RecursionError, OverflowError) as error:
            raise ValueError(f"{type(error).__name__}: {error}") from error
        return cls(op, inputs, outputs, document.get("any_floats") is True, region=region)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Signature) and (self.id, self.mask) == (other.id, other.mask)

    def __hash__(self) -> int:
        return hash(self.id)

    def __str__(self) -> str:
        inputs = "|".join(f"{name}:{to_text(value)}" for name, value in self.inputs)
        outputs = ", ".join(map(to_text, self.outputs))
        return f"{inputs}->{outputs}" if len(self.outputs) == 1 else f"{inputs}->({outputs})"

    def __repr__(self) -> str:
        return f"Signature({self.op} {self})"


def _refuse(constant: str) -> None:
    raise ValueError(f"{constant} is not JSON")


def _dumps(document: Any) -> str:
    return json.dumps(document, separators=(",", ":"), allow_nan=False)
