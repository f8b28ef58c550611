"""The ReplayHub server. Internal: run it with `replayhub serve` or `replayhub.local()`."""
