"""What a flag means when it is given more than once."""

import functools
import inspect
import re
from collections.abc import Callable
from pathlib import Path
from types import UnionType
from typing import Annotated, Any, get_args

from typer.models import OptionInfo

from shapelog._util.errors import ShapeLogError

# How --help shows a comma-separated list: `N,...`, a plural such as `NAMES`, or `GLOB`.
_LIST_METAVAR = re.compile(r".*,\.\.\.|[A-Z]+S|GLOB")
_SINGLE_INPUTS = ("logs", "results")  # where keeping only the last would leave data out


def with_repeatable_flags(command: Callable[..., Any]) -> Callable[..., Any]:
    """Makes every list flag add up: the command receives `--models a --models b` as `a,b`."""
    signature = inspect.signature(command)
    parameters = {name: _repeatable(p) or p for name, p in signature.parameters.items()}
    repeatable = [name for name, p in signature.parameters.items() if parameters[name] is not p]

    @functools.wraps(command)
    def with_joined(**flags: Any) -> Any:
        for name in repeatable:
            flags[name] = _joined(name, list(dict.fromkeys(flags[name] or ())))
        return command(**flags)

    shown = signature.replace(parameters=list(parameters.values()))
    with_joined.__signature__ = shown  # type: ignore[attr-defined]
    with_joined.__annotations__ = {name: p.annotation for name, p in parameters.items()}
    return with_joined


def _repeatable(parameter: inspect.Parameter) -> inspect.Parameter | None:
    """The parameter as a list, if its flag's repeats matter and typer would drop them."""
    kind, option, *_ = *get_args(parameter.annotation), None, None
    if not isinstance(option, OptionInfo):
        return None
    item = next(iter(get_args(kind)), kind) if isinstance(kind, UnionType) else kind
    is_list = item is str and _LIST_METAVAR.fullmatch(option.metavar or "")
    if not is_list and not (parameter.name in _SINGLE_INPUTS and item in (str, Path)):
        return None
    default = parameter.default
    return parameter.replace(
        annotation=Annotated[list[item] | None, option],  # type: ignore[valid-type]
        default=default if default in (None, parameter.empty) else [default],
    )


def _joined(name: str, values: list[Any]) -> Any:
    if len(values) <= 1:
        return next(iter(values), None)
    if name in _SINGLE_INPUTS:
        raise ShapeLogError(f"--{name} is given {len(values)} times and takes one path; give one")
    return ",".join(values)
