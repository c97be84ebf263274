"""Sets of ops, written as names and globs. Families and traits both match their ops here."""

import fnmatch
import functools
import re


class OpSet:
    """The ops that any of some names match: `op in OpSet("mm *_loss max.other")`.

    A name is a glob over aten's ops, and also matches the op's in-place form. It may pick one
    overload (`max.other`), or another namespace (`higher_order::flex_attention`).
    """

    def __init__(self, names: str) -> None:
        self.names = tuple(names.split())
        self._known: dict[str, bool] = {}

    @functools.cached_property
    def _pattern(self) -> re.Pattern[str]:
        """Compiled on first use, so that `import shapelog` stays quick."""
        return re.compile("|".join(map(_as_regex, self.names)))

    def __contains__(self, op: object) -> bool:
        """`op` is an overload or a packet, as torch's object or as text like `aten.mm.default`."""
        text = str(op)
        if text not in self._known:
            namespace, _, rest = text.partition(".")
            name, _, overload = rest.partition(".")
            spellings = (f"{namespace}::{n}.{overload}" for n in (name, name.removesuffix("_")))
            self._known[text] = any(map(self._pattern.match, spellings))
        return self._known[text]


def _as_regex(name: str) -> str:
    qualified = name if "::" in name else f"aten::{name}"
    return fnmatch.translate(qualified if "." in name else f"{qualified}.*")
