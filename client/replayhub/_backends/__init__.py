"""Where a buffer lives: on one server, or on several as shards. `base` is the interface."""
