"""Groups, late fields, leases, steps and drops."""
