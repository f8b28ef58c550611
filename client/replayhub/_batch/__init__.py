"""`Batch`, and its conversion to padded arrays and tensors."""
