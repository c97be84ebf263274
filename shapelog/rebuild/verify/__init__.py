"""Proving that logged calls can be made again. `run.py` shares them out to `worker.py`."""

from shapelog.rebuild.verify.plan import STATUSES, Bounds, verify

__all__ = ["STATUSES", "Bounds", "verify"]
