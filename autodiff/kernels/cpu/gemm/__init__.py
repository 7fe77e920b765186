"""Matrix products, on one register tile."""
