"""A handler for each command in `replayhub.protocol.commands`."""
