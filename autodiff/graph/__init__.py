"""The graph of ops that a recording yields, and the passes that make a program of it."""
