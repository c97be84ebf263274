"""What runs in a replay's workers. Under `python:PATH` only torch is there to import."""
