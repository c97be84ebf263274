"""Following `torch.compile`: Inductor's launches, and compiling with no GPU."""
