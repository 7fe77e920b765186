"""`fit`, and what it takes for its runs to stop at any step and carry on."""

from ..train.loop import History, fit
