"""Real arguments for the calls in a log."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, overload

from shapelog._util.errors import ShapeLogError
from shapelog.core.ops import select_ops
from shapelog.core.ops.names import op_text
from shapelog.core.ops.regions import is_backward
from shapelog.core.signature import Signature
from shapelog.core.signature.logs import Logs


@dataclass(frozen=True)
class Inputs(Sequence[dict[str, Any]]):
    """Each item is one call's keyword arguments. Its tensors are made anew each time it is read."""

    signatures: tuple[Signature, ...]
    counts: tuple[int, ...]
    _options: Mapping[str, Any]

    def __len__(self) -> int:
        return len(self.signatures)

    @overload
    def __getitem__(self, index: int) -> dict[str, Any]: ...
    @overload
    def __getitem__(self, index: slice) -> "Inputs": ...
    def __getitem__(self, index: int | slice) -> "dict[str, Any] | Inputs":
        if isinstance(index, slice):
            return replace(self, signatures=self.signatures[index], counts=self.counts[index])
        from shapelog.rebuild.call import rebuild

        return rebuild(self.signatures[index], **self._options).arguments

    def __iter__(self) -> Any:
        # The inherited one would take an IndexError from inside torch for the end.
        return (self[index] for index in range(len(self)))


def construct_input(
    logs: Mapping[str, Mapping[Signature, int]],
    op: Any,
    device: Any = None,
    most_common: int | None = None,
    *,
    seed: int = 0,
    dtype: Any = None,
    requires_grad: bool = False,
) -> Inputs:
    """The arguments of an op's recorded calls, the most frequent first.

    Tensors have the recorded shapes, strides, alignment and dtypes. Floating-point values are
    standard normal, except where an op needs others to be valid; see `input_rule`.

    Args:
        logs: What `open_logs` returns, or a `ShapeLog`'s `logs`.
        op: An overload from `torch.ops`, or its name. `"aten.mm"` will do if the logs hold only
            one of its overloads. A fused pattern's name gives the arguments of its function.
        device: Where to put the tensors. By default, where they were recorded. Those that a
            GPU run kept on the CPU stay there.
        most_common: Keep only this many signatures.
        seed: The same seed gives the same values. The global random state is left alone.
        dtype: Replaces each call's main floating-point dtype.
        requires_grad: Set on the floating-point inputs that the op does not write to.

    Returns:
        A sequence with one dictionary of keyword arguments for each signature. An item's tensors
        are made each time it is read, so only the calls in use take memory. The sequence's
        `signatures` and `counts` say what each item is and how often it was called.

    Raises:
        ShapeLogError: If `op` does not name exactly one overload in the logs. Reading an item
            raises it if that call cannot be made here, as when it needs a GPU and there is none.

    Example:
        logs = shapelog.open_logs("reference")
        for kwargs in shapelog.construct_input(logs, "aten.mm", "cpu", most_common=3):
            torch.ops.aten.mm.default(**kwargs)
    """
    patterns = logs.regions if isinstance(logs, Logs) else {}
    names = select_ops(op_text(op), [*logs, *patterns], "in these logs")
    if len(names) != 1:
        found = ", ".join(names[:6]) or "nothing"
        raise ShapeLogError(f"{op} matches {found} in these logs; name one overload")
    if most_common is not None and most_common < 0:
        raise ShapeLogError(f"most_common is {most_common}; give a count, or None for all")
    forward = (call for call in logs[names[0]].items() if not is_backward(call[0]))
    calls = sorted(forward, key=lambda call: -call[1])[:most_common]
    options = {"device": device, "seed": seed, "dtype": dtype, "requires_grad": requires_grad}
    return Inputs(tuple(s for s, _ in calls), tuple(count for _, count in calls), options)
