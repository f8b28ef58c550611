"""Both ends of a copy: the instants that clients read, and the drafts that they fill."""
