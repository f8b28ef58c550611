"""How requests reach a server: connections, retries and the pool."""
