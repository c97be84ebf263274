"""Counting regions and their backward passes, and finding those that are modules."""
