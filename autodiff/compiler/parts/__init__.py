"""A function that cannot be replayed whole, cut at the line that stands in the way into parts that can."""
