"""Running a program for its shapes alone: a stand-in CUDA runtime, and a mode that skips kernels.

This file imports nothing, because `runtime.load` must come before `import torch`.
"""
