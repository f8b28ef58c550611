"""The HTTP service. One event loop owns every buffer; only disk work leaves it."""
