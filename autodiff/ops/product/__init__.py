"""Matrix products, and what comes down to them."""
