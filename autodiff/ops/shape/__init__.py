"""Ops that move elements to places that do not depend on any value."""
