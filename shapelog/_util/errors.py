"""The error that bad input raises, and helpers that word it."""

import difflib
from collections.abc import Iterable


class ShapeLogError(Exception):
    """Bad usage or unreadable input. The message is one line: the cause, then the remedy."""


def unknown(kind: str, name: str, choices: Iterable[str], hint: str = "") -> ShapeLogError:
    """The error for a name that is not among `choices`, offering the nearest ones."""
    by_lower = {choice.lower(): choice for choice in choices}
    message = f"unknown {kind} {name!r}"
    if 0 < len(by_lower) <= 8:
        message += f"; choose from {', '.join(by_lower.values())}"
    elif by_lower:
        near = difflib.get_close_matches(name.lower(), by_lower, n=3, cutoff=0.5)
        near = near or difflib.get_close_matches(name.lower(), by_lower, n=3, cutoff=0)
        message += f"; nearest: {', '.join(by_lower[choice] for choice in near)}"
    return ShapeLogError(f"{message} ({hint})" if hint else message)


def first_line(error: BaseException | str, limit: int = 300) -> str:
    """An error's message, cut to fit one line of ours."""
    line = next((line.strip() for line in str(error).splitlines() if line.strip()), "")
    return line if len(line) <= limit else line[: limit - 3] + "..."
