"""Running a model for real under `torch.profiler`. Workers import this, so it imports nothing."""
