"""Planning leases, steps, and what the server drops or takes back by itself."""
