"""Estimates of the time for which a call keeps a GPU busy. docs/estimate.md explains the model.

It reads a log's stored columns as NumPy arrays, since parsing every signature of a large log would
take seconds. Each kind of kernel has a module with the same three parts: `describe` gives the
work of some calls on any card, `time_us` prices that work on one card, and `SLOW_PATHS` explains
the fields of the work that flag a slow kernel.
"""
