"""Benchmarks of what an actor or a learner gets through the SDK and its integrations."""
