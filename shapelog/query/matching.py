"""Picking runs by model and size, in the same way for statuses and for logs."""

from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

from shapelog._util.errors import ShapeLogError
from shapelog._util.globs import match_names, split_list
from shapelog._util.spelling import setting


def short_model_name(model: str) -> str:
    """Without its library, owner or folders: `hf:meta-llama/Llama-3-8B` is `Llama-3-8B`."""
    name = model.split(":", 1)[-1].removesuffix("/config.json")
    return name.rstrip("/").rpartition("/")[2] or model


def match_models(patterns: Iterable[str], known: Sequence[str]) -> list[str]:
    """As `match_names`, but a pattern that matches no full name may match short ones.

    So `resnet50` keeps meaning that model alone, even beside `timm:resnet50`.
    """
    matched = []
    for pattern in patterns:
        glob = pattern.lower()
        by_short_name = [n for n in known if fnmatchcase(short_model_name(n).lower(), glob)]
        if by_short_name and not any(fnmatchcase(name.lower(), glob) for name in known):
            matched += by_short_name
        else:
            matched += match_names("model", [pattern], known)
    return list(dict.fromkeys(matched))


def parse_sizes(name: str, text: str) -> list[int]:
    """The numbers of a setting such as `batch_size`."""
    items = split_list(text)
    if not items or not all(item.isdecimal() and int(item) > 0 for item in items):
        remedy = "give positive numbers, such as 1,8,32"
        raise ShapeLogError(f"cannot read {setting(name)} {text!r}; {remedy}")
    return list(dict.fromkeys(map(int, items)))


def wanted_sizes(column: str, text: str) -> list[int | None]:
    """The values of `batch_size`, `seq_len` or `tp` that a filter such as `1,8` lets through."""
    sizes: list[int | None] = [*parse_sizes(column, text)]
    if column == "tp" and 1 in sizes:
        sizes.append(None)  # a run without --tp is not split either
    return sizes
