"""What one client knows of one sharded buffer."""
