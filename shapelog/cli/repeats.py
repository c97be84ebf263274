"""What a flag means when it is given more than once."""

import inspect
import re
from collections.abc import Callable
from pathlib import Path
from types import UnionType
from typing import Annotated, Any, get_args

from typer.models import OptionInfo

from shapelog._util.errors import ShapeLogError
from shapelog.cli.rewriting import Flags, rewritten

# How --help shows a comma-separated list: `N,...`, a plural such as `NAMES`, or `GLOB`.
_LIST_METAVAR = re.compile(r".*,\.\.\.|[A-Z]+S|GLOB")
_SINGLE_INPUTS = ("logs", "results")  # where keeping only the last would leave data out


def with_repeatable_flags(command: Callable[..., Any]) -> Callable[..., Any]:
    """Makes every list flag add up: the command receives `--models a --models b` as `a,b`."""
    lists = list(filter(None, map(_repeatable, inspect.signature(command).parameters.values())))
    return rewritten(command, lists, lambda flags: {p.name: _joined(p.name, flags) for p in lists})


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


def _joined(name: str, flags: Flags) -> Any:
    values = list(dict.fromkeys(flags[name] or ()))
    if len(values) <= 1:
        return next(iter(values), None)
    if name in _SINGLE_INPUTS:
        raise ShapeLogError(f"--{name} is given {len(values)} times and takes one path; give one")
    return ",".join(values)
