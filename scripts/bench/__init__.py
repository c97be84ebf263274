"""Benchmarks of shapelog itself, each against its targets."""
