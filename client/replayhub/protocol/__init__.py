"""What the SDK and the server share. Internal: the public names are those in `replayhub`."""
