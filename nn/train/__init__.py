"""`fit`, and what it takes for its runs to stop at any step and carry on."""

from .loop import History, fit
