"""Showing typer other parameters than a command's function has."""

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any

Flags = dict[str, Any]


def flag(name: str, annotation: Any, default: Any = None) -> inspect.Parameter:
    """A parameter that typer shows as an option."""
    kind = inspect.Parameter.KEYWORD_ONLY
    return inspect.Parameter(name, kind, default=default, annotation=annotation)


def rewritten(
    command: Callable[..., Any],
    added: Iterable[inspect.Parameter],
    convert: Callable[[Flags], Flags],
    without: str = "",
) -> Callable[..., Any]:
    """`added` replace the parameters of their names. `convert` gives the command its own back."""

    @functools.wraps(command)
    def run(**flags: Any) -> Any:
        converted = convert(flags)  # which takes out the flags that it uses up
        return command(**flags | converted)

    shown = dict(inspect.signature(command).parameters) | {new.name: new for new in added}
    shown.pop(without, None)
    run.__signature__ = inspect.Signature(list(shown.values()))  # type: ignore[attr-defined]
    run.__annotations__ = {name: parameter.annotation for name, parameter in shown.items()}
    return run
