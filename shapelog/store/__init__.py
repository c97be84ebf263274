"""Logs on disk: the Parquet schema, and writing, reading and selecting rows."""
