"""The layout of a call's results, without running it and without a CUDA runtime."""

from shapelog.capture.infer import rnn  # noqa: F401  (registers its rules)
from shapelog.capture.infer.meta import infer
from shapelog.capture.infer.values import depends_on_values

__all__ = ["depends_on_values", "infer"]
