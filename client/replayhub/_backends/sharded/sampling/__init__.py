"""Samples whose rows come from several shards."""
