"""One buffer over several servers."""
