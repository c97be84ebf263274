"""Walking an op's arguments and results: nested lists, tuples and dicts. Quicker than pytree."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

T = TypeVar("T")


def map_leaves(kind: type[T], change: Callable[[T], Any], tree: Any) -> Any:
    """The same nested lists, tuples and dictionaries, with each item of one type changed."""
    if isinstance(tree, kind):
        return change(tree)
    if isinstance(tree, list):
        return [map_leaves(kind, change, item) for item in tree]
    if isinstance(tree, tuple):
        return tuple([map_leaves(kind, change, item) for item in tree])
    if isinstance(tree, dict):
        return {key: map_leaves(kind, change, item) for key, item in tree.items()}
    return tree


def leaves(kind: type[T], tree: Any) -> list[T]:
    """The items of one type in nested lists, tuples and dictionaries."""
    found: list[T] = []
    _gather(kind, (tree,), found)
    return found


def _gather(kind: type[T], items: Iterable[Any], found: list[T]) -> None:
    for item in items:
        if isinstance(item, kind):
            found.append(item)
        elif isinstance(item, (list, tuple)):
            _gather(kind, item, found)
        elif isinstance(item, dict):
            _gather(kind, item.values(), found)
