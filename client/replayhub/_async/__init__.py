"""`AsyncClient`: the blocking client's own code, run so that its waits yield to an event loop."""
