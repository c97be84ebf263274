"""Users' own rules for sizes, FLOPs and bytes."""

import inspect
import json
import math
import numbers
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from shapelog._util.errors import ShapeLogError, first_line
from shapelog.core.ops.names import op_matcher, op_text
from shapelog.core.signature import Signature

Rule = TypeVar("Rule", bound=Callable[..., Any])

# The named sizes that a log has columns for.
STORED_SIZES = (
    *("m", "n", "k", "batch", "groups"),
    *("heads", "kv_heads", "q_len", "kv_len", "head_dim", "head_dim_v", "window"),
)


@dataclass
class _UserRule:
    matches: Callable[[str], bool]
    function: Callable[..., Any]
    names: frozenset[str] | None  # of the arguments that it takes; None if it takes any
    has_failed: bool = False


_RULES: list[_UserRule] = []


def cost_rule(*ops: Any) -> Callable[[Rule], Rule]:
    """Registers a function that gives the FLOPs, bytes and named sizes of one call of an op.

    The function gets the call's arguments as keywords, by their names in the op's schema, and may
    leave out those that it does not need. A tensor comes as an object with `shape`, `strides`,
    `dtype` (a short name such as `"bf16"`), `numel` and `itemsize`. The function returns a
    dictionary with any of `flops`, `bytes` and named sizes; shapelog's own rules give the rest.

        @shapelog.cost_rule("mylib::matmul")
        def matmul_cost(a, b):
            (m, k), n = a.shape, b.shape[1]
            return {"flops": 2 * m * n * k, "m": m, "n": n, "k": k}

    The rule applies to logs that this process writes, which keep its results, and to those that
    it reads. If it raises, a warning says so, and the call is costed without it.

    Args:
        *ops: Ops from `torch.ops`, or names such as `"mylib::matmul"`. Where several rules name
            one op, the latest applies.
    """
    if any(inspect.isfunction(op) for op in ops):
        raise ShapeLogError('cost_rule needs an op; write @shapelog.cost_rule("mylib::op")')
    matches = op_matcher(",".join(map(op_text, ops)))

    def register(function: Rule) -> Rule:
        parameters = inspect.signature(function).parameters
        takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
        _RULES.append(_UserRule(matches, function, None if takes_any else frozenset(parameters)))
        return function

    return register


def has_user_rule(op: str) -> bool:
    """Whether a `cost_rule` of this process covers the op."""
    return any(rule.matches(op) for rule in _RULES)


def user_costs(signature: Signature) -> dict[str, Any]:
    """What the user's rule gives for this call. Empty if there is no rule."""
    rule = next((rule for rule in reversed(_RULES) if rule.matches(signature.op)), None)
    if rule is None:
        return {}
    arguments = signature.arguments
    if rule.names is not None:
        arguments = {name: value for name, value in arguments.items() if name in rule.names}
    try:
        return _checked(rule.function(**arguments))
    except Exception as error:  # the user's code, whose fault must not cost them a recording
        if not rule.has_failed:
            rule.has_failed = True
            cause = f"{type(error).__name__}: {first_line(error)}"
            warnings.warn(
                f"the cost rule for {signature.op} failed ({cause}), so such calls are costed "
                f"without it; its arguments are {', '.join(signature.arguments)}",
                stacklevel=1,
            )
        return {}


def user_costs_json(signature: Signature) -> str | None:
    """The same as a log stores it, so that it outlives the process that has the rule."""
    costs = user_costs(signature)
    return json.dumps(costs) if costs else None


def parse_user_costs(text: str | None) -> dict[str, Any]:
    """The inverse of `user_costs_json`. Raises ValueError on what that cannot have written."""
    return _checked(json.loads(text)) if text else {}


def _checked(costs: object) -> dict[str, Any]:
    if costs is None:
        return {}
    if not isinstance(costs, Mapping) or not all(isinstance(name, str) for name in costs):
        raise ValueError("costs must be a dictionary by name, such as {'flops': 100}")
    return {name: _checked_value(name, value) for name, value in costs.items() if value is not None}


def _checked_value(name: str, value: object) -> Any:
    is_count = name in ("flops", "bytes", *STORED_SIZES)
    if isinstance(value, tuple | list) and not is_count:
        return tuple(_number(name, item) for item in value)
    number = _number(name, value)
    if is_count and number < 0:
        raise ValueError(f"{name} is {number}, and must not be negative")
    return round(number) if is_count else number


def _number(name: str, value: object) -> int | float:
    """As Python's own type, since a rule may compute with NumPy's."""
    if isinstance(value, bool):
        return value
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, numbers.Real) and math.isfinite(value):
        return float(value)
    raise ValueError(f"{name} is {value!r}, and must be a number")
