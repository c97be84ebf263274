"""Lists of names and globs, as flags give them."""

from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

from shapelog._util.errors import unknown


def split_list(text: str) -> list[str]:
    """The items of a comma-separated list."""
    return [item.strip() for item in text.split(",") if item.strip()]


def match_names(kind: str, patterns: Iterable[str], known: Sequence[str]) -> list[str]:
    """The names that match any pattern, in any letter case. `all` matches every name.

    Where names can hold commas, as those of runs do, a whole list may be given as one pattern.
    """
    matched: list[str] = []
    for pattern in patterns:
        found = _matching_list(pattern, known)
        if not found and pattern != "all":
            absent = (item for item in split_list(pattern) if not _matching(item, known))
            raise unknown(kind, next(absent, pattern), known)
        matched += found
    return list(dict.fromkeys(matched))


def _matching(pattern: str, known: Sequence[str]) -> list[str]:
    glob = "*" if pattern == "all" else pattern.lower()
    return [name for name in known if name == pattern or fnmatchcase(name.lower(), glob)]


def _matching_list(text: str, known: Sequence[str]) -> list[str]:
    """A comma ends an item wherever that leaves every item with a match."""
    pieces = text.split(",")
    from_piece: dict[int, list[str]] = {len(pieces): []}  # the matches of the rest of the list
    for start in reversed(range(len(pieces))):
        for end in sorted(from_piece):
            if found := _matching(",".join(pieces[start:end]), known):
                from_piece[start] = found + from_piece[end]
                break
    return from_piece.get(0, [])
