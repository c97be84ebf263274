"""A region: a small graph of logged calls, which is stored, rebuilt, checked and timed as one.

Fused patterns and modules are two ways of finding one.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

from shapelog.core.signature import codec
from shapelog.core.signature.values import Symbol, Value

GRAD_OUTPUT = "grad_output"  # the last input of a region's backward pass


def variable(name: str) -> Symbol:
    """In a step's arguments: one of the region's inputs, or an earlier step's result."""
    return Symbol("variable", name)


class Step(NamedTuple):
    """`result = function(*args, **kwargs)`. It names an op, or one of `STEP_FUNCTIONS`."""

    result: str
    function: str
    args: tuple[Value, ...]
    kwargs: tuple[tuple[str, Value], ...] = ()


@dataclass(frozen=True)
class Region:
    """What a region's signature holds beyond its inputs and outputs."""

    steps: tuple[Step, ...]  # the model's own computation; the last gives the output
    keywords: tuple[str, ...] = ()  # the inputs that a fused function takes by name
    requires_grad: tuple[str, ...] = ()  # the inputs that gradients flow to
    # The `op` and `args` of the logged calls that it is made of. They are no part of its id.
    members: tuple[tuple[str, str], ...] = ()
    weights: tuple[str, ...] = ()  # the inputs that are a module's parameters and buffers
    written: tuple[str, ...] = ()  # and those that its steps change in place

    def canonical(self) -> dict[str, Any]:
        steps = [
            [result, function, codec.encode(args), codec.encode(kwargs)]
            for result, function, args, kwargs in self.steps
        ]
        names = {"keywords": self.keywords, "requires_grad": self.requires_grad}
        optional = {"weights": self.weights, "written": self.written}
        return {"steps": steps, **names, **{key: given for key, given in optional.items() if given}}

    def encode(self) -> dict[str, Any]:
        return self.canonical() | {"members": self.members}

    @classmethod
    def decode(cls, data: dict[str, Any]) -> "Region":
        steps = tuple(
            Step(
                str(result),
                str(function),
                tuple(map(codec.decode, args)),
                tuple((str(name), codec.decode(value)) for name, value in kwargs),
            )
            for result, function, args, kwargs in data["steps"]
        )
        return cls(
            steps,
            tuple(map(str, data["keywords"])),
            tuple(map(str, data["requires_grad"])),
            tuple((str(op), str(args)) for op, args in data["members"]),
            tuple(map(str, data.get("weights", ()))),
            tuple(map(str, data.get("written", ()))),
        )
