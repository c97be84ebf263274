"""The IMPL language: what may stand in for a recorded op.

A kind of implementation has a row in `KINDS` here, and a class in `worker/registry.py`.
"""

import os
import re
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shapelog._util.errors import ShapeLogError, unknown
from shapelog.process.workers.imports import absolute, source_files

SDPA_BACKENDS = ("flash", "efficient", "cudnn", "math")
FORMS = (
    "aten",
    "compile",
    "sdpa:BACKEND",
    "sdpa:FILE.py:FUNCTION",
    "FILE.py:FUNCTION",
    "MODULE:FUNCTION",
    "FILE.cpp|cu:FUNCTION",
    "python:PATH",
    "FOLDER",
)
_EXTENSION = re.compile(r"(?P<file>.+\.(?:cpp|cu)):(?P<function>.*)")
_CPP_NAME = re.compile(r"[A-Za-z_]\w*(::[A-Za-z_]\w*)*")


@dataclass(frozen=True, kw_only=True)
class ImplTraits:
    """How a replay treats one kind of implementation."""

    is_recorded_op: bool = False  # so it has nothing to compile or tune, and shows the call's cost
    is_users: bool = False  # the user's code, which may serve calls that torch cannot run here
    compiles: bool = False  # its first call is a compile, whose time is reported
    is_attention: bool = False  # it is called as `scaled_dot_product_attention` is
    goes_by_name: bool = False  # it has a kernel for each logged call, by its `problem_name`
    builds: bool = False  # it is built from source before the replay starts


KINDS = {
    "aten": ImplTraits(is_recorded_op=True),
    "compile": ImplTraits(compiles=True),
    "sdpa": ImplTraits(is_attention=True),
    "user": ImplTraits(is_users=True),
    "user_sdpa": ImplTraits(is_users=True, is_attention=True),
    "answers": ImplTraits(is_users=True, goes_by_name=True),
    "extension": ImplTraits(is_users=True, builds=True),
}


@dataclass(frozen=True)
class Impl:
    """One implementation, named but not yet loaded."""

    name: str  # as the user wrote it
    kind: str  # a key of KINDS
    target: Any = ""  # a backend, SOURCE:FUNCTION, a callable, or a pickled callable
    python: str | None = None  # another interpreter to run it under
    files: tuple[Path, ...] = ()  # that it is known to read

    @property
    def traits(self) -> ImplTraits:
        return KINDS[self.kind]

    def runs_same_code(self, other: "Impl") -> bool:
        """However the two are spelled."""
        return (self.kind, self.target, self.python) == (other.kind, other.target, other.python)


ATEN = Impl("aten", "aten")


def parse_impl(text: str) -> Impl:
    """From one of `FORMS`."""
    if text in ("aten", "compile"):
        return Impl(text, text)
    if (folder := Path(text).expanduser()).is_dir() and text:
        if not (files := tuple(sorted(folder.absolute().glob("*.py")))):
            raise ShapeLogError(f"{text} holds no answers; give each problem a file of its name")
        return Impl(text, "answers", files, files=files)
    prefix, _, rest = text.partition(":")
    if prefix == "sdpa" and ":" in rest:
        return _python_function(text, "user_sdpa", rest)
    if prefix == "sdpa":
        if rest not in SDPA_BACKENDS:
            raise unknown("attention backend", rest, SDPA_BACKENDS, "or sdpa:FILE.py:FUNCTION")
        return Impl(text, "sdpa", rest)
    if prefix == "python":
        return _interpreter(text, rest)
    if match := _EXTENSION.fullmatch(text):
        return _extension(text, match["file"], match["function"])
    return _python_function(text, "user", text)


def _python_function(name: str, kind: str, place: str) -> Impl:
    module, _, function = place.rpartition(":")
    if not module or not function:
        raise unknown("impl", name, FORMS)
    if _EXTENSION.fullmatch(place):
        raise ShapeLogError(f"sdpa: takes a Python function; call {module} from one")
    return Impl(name, kind, f"{absolute(module)}:{function}", files=tuple(source_files(module)))


def _interpreter(name: str, program: str) -> Impl:
    found = shutil.which(os.path.expanduser(program))  # noqa: PTH111  (`Path` would drop a "./")
    if found is None:
        raise ShapeLogError(f"{program!r} is no program; write python:ENVIRONMENT/bin/python")
    # Following the link would leave its virtual environment.
    python = os.path.abspath(found)  # noqa: PTH100
    return Impl(name, "aten", python=python, files=(Path(python),))


def _extension(name: str, file: str, function: str) -> Impl:
    source = Path(file).expanduser().absolute()
    if not source.is_file():
        raise ShapeLogError(f"there is no file {file}; check the path in {name}")
    if not _CPP_NAME.fullmatch(function):
        raise ShapeLogError(f"{function!r} names no C++ function; write {file}:FUNCTION")
    return Impl(name, "extension", (source, function), files=(source,))
