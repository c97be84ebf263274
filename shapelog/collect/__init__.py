"""Making logs: `harvest/` runs the models of `suites/`, and `record/` runs a user's script.

Workers import this file before they load the stand-in runtime, so it imports nothing.
"""
