"""Checking new items, and planning where they go."""
