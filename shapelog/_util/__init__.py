"""Plumbing that knows nothing of torch or of logs: errors, limits, text and atomic writes."""
