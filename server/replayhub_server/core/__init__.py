"""Buffers in memory. Nothing here knows HTTP, the disk or the event loop."""
