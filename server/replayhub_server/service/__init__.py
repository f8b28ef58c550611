"""What the server does, without HTTP. One event loop owns every buffer."""
