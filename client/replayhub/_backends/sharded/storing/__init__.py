"""Stores whose rows go to several shards."""
