"""Optimizers and schedules. Import it in place of `torch.optim`."""

from optim import lr_scheduler
from optim.first_order import SGD, Adadelta, Adagrad, Adam, AdamW, RMSprop
from optim.optimizer import Optimizer
