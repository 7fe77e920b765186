"""The ways in which the commonest calls of ops skip the dispatcher, against which each is tested."""
