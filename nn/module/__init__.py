"""`Module`, the base class of layers and models: its members, its state and its hooks."""

from .base import Module
