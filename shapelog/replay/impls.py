"""The IMPL language: what may stand in for a recorded op."""

import os
import shutil
from dataclasses import dataclass

from shapelog.errors import ShapeLogError, unknown
from shapelog.workers.imports import absolute

SDPA_BACKENDS = ("flash", "efficient", "cudnn", "math")


@dataclass(frozen=True)
class Impl:
    name: str  # as the user wrote it
    kind: str  # aten, compile, sdpa or user
    target: str | bytes = ""  # a backend, MODULE:FUNCTION, or a pickled callable
    python: str | None = None  # another interpreter to run it under


def parse_impl(text: str) -> Impl:
    if text in ("aten", "compile"):
        return Impl(text, text)
    prefix, _, rest = text.partition(":")
    if prefix == "sdpa":
        if rest not in SDPA_BACKENDS:
            raise unknown("attention backend", rest, SDPA_BACKENDS)
        return Impl(text, "sdpa", rest)
    if prefix == "python":
        found = shutil.which(os.path.expanduser(rest))  # noqa: PTH111  (`Path` would drop a "./")
        if found is None:
            raise ShapeLogError(f"{rest!r} is no program; write python:ENVIRONMENT/bin/python")
        # Following the link would leave its virtual environment.
        return Impl(text, "aten", python=os.path.abspath(found))  # noqa: PTH100
    module, _, function = text.rpartition(":")
    if not module or not function:
        forms = (
            "aten",
            "compile",
            "sdpa:BACKEND",
            "FILE.py:FUNCTION",
            "MODULE:FUNCTION",
            "python:PATH",
        )
        raise unknown("impl", text, forms)
    return Impl(text, "user", f"{absolute(module)}:{function}")
