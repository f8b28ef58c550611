"""What a buffer keeps only because it is a shard."""
