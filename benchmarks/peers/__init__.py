"""What ReplayHub is compared with."""
