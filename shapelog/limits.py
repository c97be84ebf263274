"""Bounds on what a file may ask for, each well above anything real."""

MAX_FILE_BYTES = 8 << 30  # of one file, after decompression
MAX_NESTING = 32  # of lists within one argument
MAX_TENSOR_BYTES = 1 << 40  # of one rebuilt tensor
