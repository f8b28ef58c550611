"""The rules that a buffer is configured with: what is drawn, what is evicted, and when."""
