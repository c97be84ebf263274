"""Timing rebuilt calls. `worker/` measures, with torch alone; the rest plans and analyses."""
