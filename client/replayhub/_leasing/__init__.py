"""Leases and steps: their requests, and keeping a lease alive while its batch is in use."""
