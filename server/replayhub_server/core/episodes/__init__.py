"""Which step follows which, and where windows and whole episodes can start."""
