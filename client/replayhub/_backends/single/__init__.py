"""A buffer on one server."""
