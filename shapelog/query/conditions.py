"""The tests that `--where` takes. Python's parser reads them, and none of their text is run."""

import ast
import math
import operator
import re
import warnings
from collections.abc import Callable
from itertools import pairwise
from typing import Any

from shapelog._util.errors import ShapeLogError
from shapelog._util.globs import split_list
from shapelog._util.spelling import setting
from shapelog.core.ops.family import Sizes

_Value = tuple[float, ...]  # one number, or one for each dimension; empty if it is unknown
_Term = Callable[[Sizes], _Value]
_Test = Callable[[Sizes], bool]

# Floats, so that no power can take long or fill the memory.
_ARITHMETIC: dict[type, Callable[[float, float], float]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: math.pow,
}
_COMPARISONS: dict[type, Callable[[float, float], bool]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_WORDS = {"true": 1.0, "false": 0.0, "inf": math.inf}
_DIMENSIONS = re.compile(r"(?<![\w.])\d+(x\d+)+\b", re.IGNORECASE)
_LEADING_ZEROS = re.compile(r"(?<![\w.])0+(?=\d)")
_LONE_EQUALS = re.compile(r"(?<![<>!=])=(?!=)")
_LONGEST = 400  # characters of one test, which keeps its depth within Python's stack


class Condition:
    """One test, such as `n % 8 != 0`, `causal=true` or `kernel=3x3`.

    A single number stands for every dimension. A comparison of a size that a call lacks is false.
    """

    def __init__(self, text: str) -> None:
        self._shown = repr(text if len(text) <= 80 else f"{text[:77]}...")
        self.names: list[str] = []  # of the sizes that it reads
        source = _DIMENSIONS.sub(lambda found: f"({found[0].lower().replace('x', ',')})", text)
        source = _LONE_EQUALS.sub("==", _LEADING_ZEROS.sub("", " ".join(source.split())))
        try:
            if len(text) > _LONGEST or not re.fullmatch(r"[\w .,()<>=!+*/%-]*", source):
                raise SyntaxError
            with warnings.catch_warnings(action="error"):  # which makes `1or 2` a SyntaxError
                tree = ast.parse(source, mode="eval")
            self._test = self._read_test(tree.body)
        except (SyntaxError, OverflowError):
            raise ShapeLogError(
                f"cannot read {setting('where')} {self._shown}; write it like m>=1024, "
                "'n % 8 != 0' or kernel=3x3"
            ) from None

    def holds(self, sizes: Sizes) -> bool:
        try:
            return self._test(sizes)
        except ZeroDivisionError:
            cause = "divides by zero; test the divisor first, as in 'k>0,m/k>2'"
        except (OverflowError, ValueError):
            cause = "has a power that is too large or not real; use a smaller whole exponent"
        raise ShapeLogError(f"{setting('where')} {self._shown} {cause}")

    def _read_test(self, node: ast.expr) -> _Test:
        match node:
            case ast.BoolOp(op, values):
                combine = all if isinstance(op, ast.And) else any
                tests = list(map(self._read_test, values))
                return lambda sizes: combine(test(sizes) for test in tests)
            case ast.Compare(left, ops, others) if all(type(op) in _COMPARISONS for op in ops):
                terms = list(map(self._read_term, (left, *others)))
                links = list(zip(ops, pairwise(terms), strict=True))
                return lambda sizes: all(_compare(op, a(sizes), b(sizes)) for op, (a, b) in links)
        raise SyntaxError

    def _read_term(self, node: ast.expr) -> _Term:
        match node:
            case ast.Constant(int() | float() as number):
                return _constant(float(number))
            case ast.Name(word) if word.lower() in _WORDS:
                return _constant(_WORDS[word.lower()])
            case ast.Name(name):
                self.names.append(name)
                return lambda sizes: _value_of(sizes.get(name))
            case ast.Tuple(items):
                terms = list(map(self._read_term, items))
                return lambda sizes: tuple(number for term in terms for number in term(sizes))
            case ast.UnaryOp(ast.UAdd(), operand):
                return self._read_term(operand)
            case ast.UnaryOp(ast.USub(), operand):
                return self._read_term(ast.BinOp(ast.Constant(0), ast.Sub(), operand))
            case ast.BinOp(left, op, right) if type(op) in _ARITHMETIC:
                apply, a, b = _ARITHMETIC[type(op)], self._read_term(left), self._read_term(right)
                return lambda sizes: tuple(apply(*pair) for pair in _paired(a(sizes), b(sizes)))
        raise SyntaxError


def read_conditions(where: str) -> list[Condition]:
    """The tests of a comma-separated list."""
    return list(map(Condition, split_list(where)))


def _constant(number: float) -> _Term:
    return lambda _: (number,)


def _value_of(size: Any) -> _Value:
    if size is None:
        return ()
    return tuple(map(float, size)) if isinstance(size, tuple) else (float(size),)


def _paired(a: _Value, b: _Value) -> list[tuple[float, float]]:
    """Dimension by dimension. There are no pairs if their numbers of dimensions differ."""
    a, b = (a * len(b) if len(a) == 1 else a), (b * len(a) if len(b) == 1 else b)
    return list(zip(a, b, strict=True)) if len(a) == len(b) else []


def _compare(op: ast.cmpop, a: _Value, b: _Value) -> bool:
    if isinstance(op, ast.NotEq):  # in any dimension
        return bool(a and b) and not _compare(ast.Eq(), a, b)
    pairs = _paired(a, b)
    return bool(pairs) and all(_COMPARISONS[type(op)](*pair) for pair in pairs)
