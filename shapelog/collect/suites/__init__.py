"""Where models come from. Listing them imports no torch; building one happens in a worker."""

from shapelog.collect.suites.choose import choose_models, find_suite
from shapelog.collect.suites.protocol import MODES, ModelStep, Request, Skip, Suite

__all__ = ["MODES", "ModelStep", "Request", "Skip", "Suite", "choose_models", "find_suite"]
