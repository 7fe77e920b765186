"""Networks designed for few parameters or operations."""
