"""`fit`, and what it takes for its runs to stop at any step and carry on."""

from nn.training.loop import History, fit
