"""What a rule works with: a call's arguments, and ways to give them valid values."""

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor

from shapelog._torch import internals
from shapelog._torch.tensors import distinct_part
from shapelog._util.errors import ShapeLogError
from shapelog._util.trees import leaves
from shapelog.core.ops import op_matcher
from shapelog.core.ops.members import OpSet
from shapelog.core.ops.names import op_text
from shapelog.core.signature import Signature, TensorSpec
from shapelog.rebuild.devices import lacks_kernel
from shapelog.rebuild.tensors import NORMAL, Fill, assign


class Draft(Mapping[str, Any]):
    """A call's arguments by name. Assigning to a tensor copies values into its recorded layout."""

    def __init__(
        self, signature: Signature, arguments: dict[str, Any], fills: Mapping[str, Fill]
    ) -> None:
        self.signature = signature
        self._fills = fills
        self._arguments = arguments
        tensors = leaves(Tensor, arguments)
        self._specs = dict(zip(map(id, tensors), signature.input_tensors, strict=True))

    def __getitem__(self, name: str) -> Any:
        return self._arguments[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._arguments)

    def __len__(self) -> int:
        return len(self._arguments)

    def __setitem__(self, name: str, values: Tensor) -> None:
        assign(self[name], values.to(self[name].device))

    def _spec(self, tensor: Tensor) -> TensorSpec:
        return self._specs[id(tensor)]


def change(draft: Draft, names: str, function: Callable[[Tensor], Tensor]) -> None:
    """Pass the values of whichever of these floating-point arguments exist through `function`."""
    for tensor in leaves(Tensor, [draft.get(name) for name in names.split()]):
        if tensor.is_floating_point() and tensor.layout == torch.strided:
            values = distinct_part(tensor)
            assign(tensor, function(values if values.itemsize > 1 else values.float()))


def positive(values: Tensor) -> Tensor:
    return values.abs() + 0.1


def make_variance(draft: Draft, name: str) -> None:
    """Make an argument positive, and of the size of the square of what was drawn for it."""
    scale = draft._fills.get(name, NORMAL).scale
    change(draft, name, lambda values: (values.abs() + 0.1 * scale) * scale)


def probability(values: Tensor) -> Tensor:
    return values.sigmoid().clamp(0.01, 0.99)


def is_summarised(draft: Draft, tensor: Tensor) -> bool:
    return draft._spec(tensor).summary is not None


def spread(draft: Draft, indices: Tensor | None, bound: int, also: int | None = None) -> None:
    """Make `indices` valid for `bound` choices, and not all alike.

    Values drawn from a summary are kept if they are both. `also` is one more valid value.
    """
    if indices is None or indices.numel() == 0 or indices.layout != torch.strided:
        return
    if summary := draft._spec(indices).summary:
        low = summary.next_low if summary.low == also else summary.low
        least = -bound if also is None else 0
        if least <= low and summary.high < bound and summary.low < summary.high:
            return
    shape, bound = distinct_part(indices).shape, max(bound, 1)
    if indices.dtype != torch.int64:
        bound = min(bound, torch.iinfo(indices.dtype).max)
    values = torch.randint(bound, shape, device=indices.device)
    if values.numel() > 1 and not values.any():
        values.view(-1)[0] = bound - 1
    assign(indices, values)


def partition(total: int, parts: int, device: torch.device) -> Tensor:
    """`parts + 1` sorted boundaries, from 0 to `total`."""
    cuts = torch.randint(total + 1, (parts + 1,), device=device).sort().values
    cuts[0], cuts[-1] = 0, total if parts else 0
    return cuts


def from_forward(draft: Draft, op: Any, results: str, **given: Any) -> None:
    """Run the forward op on a backward call's own arguments, and take the `results` that it saved.

    `results` names an argument for each of the op's outputs, or `_`.
    """
    if lacks_kernel(op, draft.signature.device):  # so it cannot run the backward op either
        return
    known = {**draft, **given}
    names = [p.name for p in internals.parameters(op)]
    with torch.enable_grad():  # some kernels save nothing otherwise
        outputs = op(**{name: known[name] for name in names if name in known})
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    for name, value in zip(results.split(), outputs, strict=False):
        target = draft.get(name)
        if not isinstance(target, Tensor) or not isinstance(value, Tensor):
            continue
        if (target.shape, target.dtype, target.device) == (value.shape, value.dtype, value.device):
            draft[name] = value
        else:  # another device, dtype or library version saves it in another form
            draft._arguments[name] = value


Rule = TypeVar("Rule", bound=Callable[[Draft], None])
_RULES: list[tuple[Callable[[str], bool], Callable[[Draft], None]]] = []
_SAVED_RULES: list[tuple[Callable[[str], bool], Callable[[Draft], None]]] = []
_USER_RULES: list[tuple[Callable[[str], bool], Callable[[Draft], None]]] = []


def input_rule(*ops: Any) -> Callable[[Rule], Rule]:
    """Registers a function that makes an op's rebuilt inputs valid.

    A log holds no floating-point values, so rebuilt tensors are random. Give a rule to an op that
    needs more, such as indices within a table or probabilities that sum to one. `construct_input`,
    `verify` and `replay` all apply it, after shapelog's own rules. On the command line, name the
    module that registers it with `--import`.

    The function gets a mapping of the call's arguments, already made, by their names in the op's
    schema. Assigning a tensor to a name copies its values into that argument, which keeps its
    recorded shape, strides and dtype. torch's random functions are seeded while the function runs.

    Args:
        *ops: The ops that the rule is for: overloads from `torch.ops`, names such as
            `"mylib::lookup"`, globs or families.

    Returns:
        A decorator that registers its function and returns it unchanged.

    Raises:
        ShapeLogError: If no op is given.

    Example:
        @shapelog.input_rule("mylib::lookup")
        def valid_rows(args):
            args["rows"] = torch.randint(len(args["table"]), args["rows"].shape)
    """
    if any(inspect.isfunction(op) for op in ops):
        raise ShapeLogError('input_rule needs an op; write @shapelog.input_rule("mylib::op")')
    matches = op_matcher(",".join(map(op_text, ops)))

    def register(function: Rule) -> Rule:
        _USER_RULES.append((matches, function))
        return function

    return register


def rule(patterns: str, saved: bool = False) -> Callable[[Rule], Rule]:
    """For our own rules: globs over op names, which cover in-place and `_foreach_` forms too.

    A `saved` rule derives what a forward op saved from the other inputs, so it runs after the rest.
    """
    prefixes = ("", "_foreach_", "torchvision::")
    names = [prefix + name for name in patterns.split() if "::" not in name for prefix in prefixes]
    ops = OpSet(" ".join([*names, *(name for name in patterns.split() if "::" in name)]))

    def register(function: Rule) -> Rule:
        (_SAVED_RULES if saved else _RULES).append((ops.__contains__, function))
        return function

    return register


def rules_for(
    op: str, alter: Callable[[Draft], None] | None = None
) -> list[Callable[[Draft], None]]:
    """In the order that they run. `alter` changes inputs that are already valid."""
    first, saved = _own_rules(op)
    users = [function for matches, function in _USER_RULES if matches(op)]
    return [*first, *([alter] if alter else []), *saved, *users]


@functools.cache
def _own_rules(op: str) -> list[list[Callable[[Draft], None]]]:
    groups = _RULES, _SAVED_RULES
    return [[function for matches, function in rules if matches(op)] for rules in groups]
