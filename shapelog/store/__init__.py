"""Logs and statuses on disk: their Parquet schema, and reading, writing and migrating them."""
