"""What happens in a buffer, and what is in it. Nothing here changes a buffer."""
