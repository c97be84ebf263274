"""Recording a user's own script, unchanged.

`run.py` starts it and stores the outcome, and `worker.py` runs it. Its counts pass between them
through the files of `journal.py`, so that they outlive the worker however it ends.
"""
