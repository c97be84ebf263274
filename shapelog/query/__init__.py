"""Choosing the rows of some logs, adding them up by signature, and ranking them."""
