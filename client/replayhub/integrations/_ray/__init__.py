"""The parts of `replayhub.integrations.ray`."""
