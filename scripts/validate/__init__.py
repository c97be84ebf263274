"""Comparisons with torch's own code, and with what others recorded on real GPUs."""
