"""An op that is bound to its arguments."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from shapelog._torch import internals
from shapelog._util.trees import leaves


@dataclass(frozen=True)
class Call:
    """An op with real arguments, by their names in its schema."""

    op: internals.Op
    arguments: dict[str, Any]

    def run(self) -> Any:
        return internals.call(self.op, self.arguments)

    def written(self) -> list[Tensor]:
        parameters = internals.parameters(self.op)
        return leaves(Tensor, [self.arguments.get(p.name) for p in parameters if p.written])
