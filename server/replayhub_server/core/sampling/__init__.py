"""Reading items: checking a request, drawing slots, and building the reply."""
