"""Which item is in which slot, and the trees that find items by id, age or priority."""
