"""Lists of names and globs, as flags give them."""

from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

from shapelog.errors import unknown


def split_list(text: str) -> list[str]:
    return [item.strip() for item in text.split(",") if item.strip()]


def match_names(kind: str, patterns: Iterable[str], known: Sequence[str]) -> list[str]:
    """The names that match any pattern, in any letter case. `all` matches every name."""
    matched: list[str] = []
    for pattern in patterns:
        glob = "*" if pattern == "all" else pattern.lower()
        found = [name for name in known if name == pattern or fnmatchcase(name.lower(), glob)]
        if not found and pattern != "all":
            raise unknown(kind, pattern, known)
        matched += found
    return list(dict.fromkeys(matched))
