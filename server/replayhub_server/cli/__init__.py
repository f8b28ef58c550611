"""The `replayhub` command."""
