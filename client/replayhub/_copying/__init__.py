"""Reading one instant of a buffer, and copying it to another."""
