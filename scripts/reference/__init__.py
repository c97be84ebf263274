"""Making the bundled logs."""
