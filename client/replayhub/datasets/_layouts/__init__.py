"""What a table's rows mean: where episodes lie, and how rows become steps."""
