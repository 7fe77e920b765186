"""Running a model to look inside it. It loads on first use."""
