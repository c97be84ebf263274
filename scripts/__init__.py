"""Tools for working on shapelog. Run each from the clone's root, as `python -m scripts.A.B`."""
