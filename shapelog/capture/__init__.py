"""Seeing a program's calls: the recorder, its finders of regions, and the simulated GPU."""
