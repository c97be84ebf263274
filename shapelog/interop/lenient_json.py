"""JSON as the profiler writes it: too long to hold at once, and with names that it did not escape.

Streaming parsers refuse such names, and the line breaks in them. So the standard library's decoder
is given one item at a time, from a window on the text that can be mended.
"""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TextIO

from shapelog._util import limits
from shapelog.interop.source import BadItem

# An event's name ends at the key that the profiler writes next, and never holds another key.
_NAME = re.compile(r'(?<="name": ")(?:(?!":\s).)*?(?=",\s*"pid":)', re.DOTALL)
_AFTER_NAME = '"pid":'
_ESCAPE = re.compile(r'\\(["\\/bfnrt]|u[0-9a-fA-F]{4})?')
_SPACE = re.compile(r"[ \t\n\r]*")
_DECODER = json.JSONDecoder(strict=False)  # which lets a string hold line breaks and tabs
_WINDOW = 1 << 20  # characters

ListReader = Callable[[Iterator[Any]], Any]


def load(text: TextIO, readers: Mapping[str, ListReader], bare_list: str) -> dict[str, Any]:
    """The document's members. A list that `readers` names is replaced by what its reader returns.

    A document that is only a list stands for the member named `bare_list`.
    """
    window = _Window(text)
    document = {}
    if window.skip("["):
        document[bare_list] = readers[bare_list](window.items())
        window.expect("")
        return document
    window.expect("{")
    end = "}" if window.skip("}") else ","
    while end == ",":
        name = str(window.value(":")[0])
        if name in readers and window.skip("["):
            document[name] = readers[name](window.items())
            end = window.expect(",}")
        else:
            document[name], end = window.value(",}")
    window.expect("")
    return document


class _Window:
    def __init__(self, source: TextIO) -> None:
        self._source = source
        self._text, self._place = "", 0
        self._lines_before = 0

    def skip(self, mark: str) -> bool:
        found = self._peek() == mark
        self._place += found
        return found

    def expect(self, marks: str) -> str:
        """Passes one of these characters. With none, the text must be at its end."""
        mark = self._peek()
        if mark not in (list(marks) or [""]):
            raise self._refusal(_missing(marks, self._text, self._place))
        self._place += 1
        return mark

    def items(self) -> Iterator[Any]:
        """Those of a list whose opening bracket has been passed."""
        end = "]" if self.skip("]") else ","
        while end == ",":
            item, end = self.value(",]")
            yield item

    def value(self, ends: str) -> tuple[Any, str]:
        """The next value, and which of `ends` follows it."""
        self._peek()
        is_whole = was_widened = False
        while True:
            try:
                return self._decode(ends)
            except json.JSONDecodeError as error:
                if is_whole or len(self._text) - self._place > limits.MAX_TEXT_BYTES:
                    raise self._refusal(error) from error
            # Mostly the window only ends within the value, and mending is slow.
            is_whole = not self._widen()
            if was_widened or is_whole:
                self._mend(is_whole)
            was_widened = True

    def _decode(self, ends: str) -> tuple[Any, str]:
        value, end = _DECODER.raw_decode(self._text, self._place)
        end = _after_space(self._text, end)
        if end == len(self._text) or self._text[end] not in ends:
            raise _missing(ends, self._text, end)
        self._place = end + 1
        return value, self._text[end]

    def _peek(self) -> str:
        self._place = _after_space(self._text, self._place)
        while self._place == len(self._text) and self._widen():
            self._place = _after_space(self._text, self._place)
        return self._text[self._place : self._place + 1]

    def _widen(self) -> bool:
        """Drops what has been passed, and reads on. False at the end of the text."""
        self._lines_before += self._text.count("\n", 0, self._place)
        rest = self._text[self._place :]
        more = self._source.read(max(_WINDOW, len(rest)))
        self._text, self._place = rest + more, 0
        return bool(more)

    def _mend(self, is_whole: bool) -> None:
        """Mending twice changes nothing more, and keeps the lines, which errors name."""
        stop = len(self._text)
        if not is_whole:  # the window may end within a name
            stop -= len(self._text.rpartition(_AFTER_NAME)[2])
        mended = _ESCAPE.sub(_escaped, _NAME.sub(_quoted, self._text[:stop]))
        self._text = mended + self._text[stop:]

    def _refusal(self, error: json.JSONDecodeError) -> BadItem:
        remedy = "mend that line or, if the file was cut short, copy it again"
        return BadItem(self._lines_before + error.lineno, f"not whole JSON ({error.msg})", remedy)


def _after_space(text: str, place: int) -> int:
    return _SPACE.match(text, place).end()  # type: ignore[union-attr]


def _missing(marks: str, text: str, place: int) -> json.JSONDecodeError:
    wanted = " or ".join(map(repr, marks)) or "the end"
    return json.JSONDecodeError(f"Expecting {wanted}", text, place)


def _quoted(name: re.Match[str]) -> str:
    try:
        _DECODER.decode(f'"{name[0]}"')
    except json.JSONDecodeError:
        return name[0].replace("\\", "\\\\").replace('"', '\\"')
    return name[0]


def _escaped(backslash: re.Match[str]) -> str:
    return backslash[0] if backslash[1] else "\\\\"
