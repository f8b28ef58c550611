"""One buffer as the server runs it: its changes, its files and its state."""
