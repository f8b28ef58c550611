"""The items' values: typed columns, and an arena for frames and values of variable length."""
