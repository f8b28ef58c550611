"""Batches whose rows come from several buffers, in fixed shares."""
