"""`DataLoader`, its epochs and its worker processes."""

from .base import DataLoader
