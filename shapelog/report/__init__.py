"""Showing logs and results: tables, plots and the HTML page. Nothing here imports torch."""
