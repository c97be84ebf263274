"""Where models come from. Listing them imports no torch; building one happens in a worker."""

from shapelog.collect.suites.choose import choose_models, find_suite
from shapelog.collect.suites.protocol import MODES, Request, Skip, Suite, Workload

__all__ = ["MODES", "Request", "Skip", "Suite", "Workload", "choose_models", "find_suite"]
