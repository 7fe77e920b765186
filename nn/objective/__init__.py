"""A loss as a sum of terms, each with its denominator, so that it can be pooled over ranks and batches."""
