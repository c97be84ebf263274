"""How a message names a setting: as a keyword in Python, and as a flag on the command line."""

from collections.abc import Iterator
from contextlib import contextmanager

_SINGULAR_FLAGS = {"imports": "import", "impls": "impl"}  # each takes one item, and is repeated

as_flags = False  # for the whole process, and for the workers that it starts


def setting(name: str, value: object = None) -> str:
    """`setting("min_coverage", 0)` is `min_coverage=0` or `--min-coverage 0`."""
    if not as_flags:
        return f"`{name}`" if value is None else f"`{name}={value!r}`"
    flag = "--" + _SINGULAR_FLAGS.get(name, name).replace("_", "-")
    return flag if value is None or value is True else f"{flag} {value}"


@contextmanager
def spelling_flags(wanted: bool = True) -> Iterator[None]:
    """Inside it, `setting` speaks as the command line does, or as Python does if not `wanted`."""
    global as_flags
    before, as_flags = as_flags, wanted
    try:
        yield
    finally:
        as_flags = before
