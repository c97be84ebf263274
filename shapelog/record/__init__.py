"""Counting the operator calls that a program makes."""

from shapelog.record.log import ShapeLog
from shapelog.record.recorder import Recorder

__all__ = ["Recorder", "ShapeLog"]
