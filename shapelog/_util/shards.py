"""Splitting one list of work between machines."""

import re
from collections.abc import Sequence
from typing import TypeVar

from shapelog._util.errors import ShapeLogError
from shapelog._util.spelling import setting

T = TypeVar("T")


def take_shard(items: Sequence[T], shard: str | None) -> list[T]:
    """Part I of N. Parts 0/N and N/N are the same, so job arrays may count from 0 or from 1."""
    if shard is None:
        return list(items)
    match = re.fullmatch(r"(\d+)/([1-9]\d*)", shard.strip())
    if match is None or int(match[1]) > int(match[2]):
        raise ShapeLogError(
            f"cannot read {setting('shard', shard)}; write I/N with I up to N, as in 2/8"
        )
    index, count = map(int, match.groups())
    return list(items[index % count :: count])
