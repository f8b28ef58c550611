"""From `Writer.add` to store requests."""
