"""Triton launches, which bypass the dispatcher, and so have to be brought to the dispatch modes."""

from shapelog.capture.triton_launches.kernels import triton_dtype_name
from shapelog.capture.triton_launches.watch import LAUNCH_OPTIONS, Launch, watching_launches

__all__ = ["LAUNCH_OPTIONS", "Launch", "triton_dtype_name", "watching_launches"]
