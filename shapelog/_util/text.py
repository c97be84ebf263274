"""Plain-text tables that fit a terminal and are whole in a pipe, and short forms of numbers.

rich's tables cannot cut a name in the middle, or put a row's note below it.
"""

import re
import shutil
import sys
import textwrap
from collections.abc import Collection, Iterable, Sequence

# To fit, first cut the elastic columns a little, then close the gaps, then cut further.
_SQUEEZES = (("  ", 14), (" ", 6))  # the gap, and the narrowest such column
_SIZE_HEADERS = ("inputs", "shape", "mask")  # a cell of these that does not fit goes below its row
_PROSE_WIDTH = 80
_MOST_NOTE_LINES = 3


def width() -> int:
    """The room for a table. What reads a pipe or a file needs each row whole, on one line."""
    if not sys.stdout.isatty():
        return sys.maxsize
    return max(shutil.get_terminal_size().columns, _PROSE_WIDTH)


def printable(text: str) -> str:
    """Text from a log must not be able to steer the terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def table(
    headers: Sequence[str],
    rows: Iterable[Sequence[object]],
    right: Collection[str] = (),
    elastic: Sequence[str] = (),
) -> list[str]:
    """Lines of a table. `right` names the columns of numbers; `elastic` ones may be narrowed.

    Only names are ever cut, and only on a terminal. A row may have one more cell than there are
    headers, which goes on lines of its own below.
    """
    cells = [[printable("" if cell is None else str(cell)) for cell in row] for row in rows]
    widths = [max(len(row[i]) for row in (headers, *cells)) for i in range(len(headers))]
    flexible = [index for index, header in enumerate(headers) if header in elastic]
    for gap, narrowest in _SQUEEZES:
        fitted = _cut_to_fit(widths, flexible, narrowest, width() - len(gap) * (len(widths) - 1))
        if sum(fitted) + len(gap) * (len(widths) - 1) <= width():
            break
    lines = []
    for row in (headers, *cells):
        padded, below = [], []
        for header, cell, size in zip(headers, row, fitted, strict=False):
            if len(cell) > size and header.startswith(_SIZE_HEADERS):
                below += _lines_below(f"{header}: {cell}")
                cell = "below"
            cut = cell if len(cell) <= size else _shortened(cell, size)
            padded.append(cut.rjust(size) if header in right else cut.ljust(size))
        lines += [gap.join(padded).rstrip(), *below]
        if len(row) > len(headers) and row[-1]:
            lines += _lines_below(row[-1], _MOST_NOTE_LINES)
    return lines


def _lines_below(text: str, most: int | None = None) -> list[str]:
    indent = "    "
    return wrap(text, indent, most) if sys.stdout.isatty() else [indent + text]


def _cut_to_fit(widths: list[int], flexible: list[int], narrowest: int, room: int) -> list[int]:
    fitted = [min(size, room) if i in flexible else size for i, size in enumerate(widths)]
    while sum(fitted) > room and max((fitted[i] for i in flexible), default=0) > narrowest:
        fitted[max(flexible, key=fitted.__getitem__)] -= 1
    return fitted


def markdown_table(
    headers: Sequence[str], rows: Iterable[Sequence[object]], right: Collection[str] = ()
) -> list[str]:
    """As `table`, with every cell escaped so that it stays text."""

    def line(cells: Sequence[object]) -> str:
        texts = (printable("" if cell is None else str(cell)) for cell in cells)
        return "| " + " | ".join(re.sub(r"([\\|*_`<>\[\]~])", r"\\\1", t) for t in texts) + " |"

    rule = "|" + "|".join("--:" if header in right else "---" for header in headers) + "|"
    return [line(headers), rule, *map(line, rows)]


def _shortened(text: str, size: int) -> str:
    """Names that differ tend to do so at their ends, so the middle goes."""
    tail = (size - 2) // 3
    return f"{text[: size - 2 - tail]}..{text[len(text) - tail :]}"


def wrap(text: str, indent: str = "", most: int | None = None) -> list[str]:
    """A paragraph as lines, at most `most` of them."""
    return textwrap.wrap(
        printable(text),
        width() if sys.stdout.isatty() else _PROSE_WIDTH,
        initial_indent=indent,
        subsequent_indent=indent or "  ",
        max_lines=most,
        placeholder=" ..",
        break_on_hyphens=False,
    )


def quantity(number: float | None) -> str:
    """1234567 gives 1.23M."""
    if number is None:
        return "-"
    for suffix in ("", "k", "M", "G", "T", "P"):
        if abs(number) < 999.5:
            return f"{number:.3g}{suffix}"
        number /= 1000
    return f"{number:.3g}E"


def duration(microseconds: float | None) -> str:
    """1234.5 gives 1.23ms."""
    if microseconds is None:
        return "-"
    for unit in ("us", "ms"):
        if abs(microseconds) < 999.5:
            return f"{microseconds:.3g}{unit}" if microseconds >= 0.01 else f"0{unit}"
        microseconds /= 1000
    return f"{microseconds:.3g}s" if abs(microseconds) < 999.5 else f"{microseconds:,.0f}s"


def percent(part: float | None, whole: float | None = 1) -> str:
    """0.123 gives 12.3%."""
    return "-" if part is None or not whole else f"{part / whole:.1%}"


def plural(count: int, noun: str) -> str:
    """`plural(2, "call")` gives `2 calls`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
