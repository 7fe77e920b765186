"""Optimizers and schedules. Import it in place of `torch.optim`."""

from autodiff import marks
from optim import lr_scheduler
from optim.first_order import SGD, Adadelta, Adagrad, Adam, Adamax, AdamW, RAdam, RMSprop
from optim.learned import LSTMOptimizer, LSTMRule, meta_train
from optim.minimization import minimize
from optim.optimizer import Optimizer
from optim.second_order import BFGS, DFP, LBFGS, Newton

marks.library(__file__, trusted=False)
