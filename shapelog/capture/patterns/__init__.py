"""Finding fused patterns in the flow of data between calls.

A pattern is a module here with a `PATTERN`, which `finder.py` lists.
"""
