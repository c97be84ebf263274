"""Answers about whole runs: their estimated times, and how two of them differ."""
