"""Counting the operator calls that a program makes."""

from shapelog.capture.recorder.log import ShapeLog
from shapelog.capture.recorder.mode import Recorder

__all__ = ["Recorder", "ShapeLog"]
