"""From a signature back to a call that runs."""
