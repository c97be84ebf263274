"""Running code that may crash, hang or do harm: isolated workers, and their containment."""
