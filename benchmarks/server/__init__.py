"""Benchmarks of what the server's size, load and features cost."""
