"""Reading one instant of a buffer in order, and storing its items in a copy."""
