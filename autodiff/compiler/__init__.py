"""`compile`: watch what a function reads, record its ops, and replay them while nothing that it read has changed."""
