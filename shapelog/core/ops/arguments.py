"""A call's arguments, as a cost rule reads them.

An imported call may lack an argument, or hold a placeholder for it. Asking for one then raises
`Unknown`, which is the only error that a rule may end with.
"""

from collections.abc import Collection

from shapelog.core.signature import Signature, TensorSpec, Value


class Unknown(Exception):
    """The signature does not hold what a rule needs."""


class Arguments:
    """Each method takes the names that one argument has in different ops' schemas."""

    def __init__(self, signature: Signature) -> None:
        self.signature = signature
        self.op = signature.op
        self._values = dict(signature.inputs)

    def has(self, name: str) -> bool:
        """Whether the op has such an argument, even one that is None."""
        return name in self._values

    def get(self, *names: str, default: Value = None) -> Value:
        for name in names:
            if self._values.get(name) is not None:
                return self._values[name]
        return default

    def tensor(self, *names: str, min_dims: int = 0) -> TensorSpec:
        value = self.get(*names)
        if not isinstance(value, TensorSpec) or len(value.shape) < min_dims:
            raise Unknown(names)
        return value

    def integer(self, *names: str, default: int | None = None) -> int:
        value = self.get(*names, default=default)
        if not isinstance(value, int):
            raise Unknown(names)
        return value

    def integers(self, *names: str, length: int, default: int | None = None) -> tuple[int, ...]:
        """As in torch, a single number stands for all of them."""
        value = self.get(*names, default=default)
        items = value if isinstance(value, tuple) else (value,)
        if len(items) == 1:
            items *= length
        numbers = tuple(item for item in items if isinstance(item, int))
        if not len(numbers) == len(items) == length:
            raise Unknown(names)
        return numbers

    def flag(self, name: str) -> bool:
        return bool(self.integer(name, default=0))


def is_among(argument: str, names: Collection[str]) -> bool:
    """Whether a user's names include this argument. `grad` stands for any incoming gradient."""
    return argument in names or ("grad" in names and argument.startswith("grad_out"))
