"""How a writer sends to a blocking buffer with groups, where items must pass each other."""
