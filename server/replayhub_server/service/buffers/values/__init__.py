"""The values of a buffer with `storage="disk"`."""
