"""Saving the state of a user's data set or sampler, so that a pass over it can be repeated."""
