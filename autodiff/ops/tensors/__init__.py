"""Making tensors, converting them, and what they tell of themselves."""
