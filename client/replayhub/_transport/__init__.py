"""How requests reach one server: connections, retries and the pool."""
