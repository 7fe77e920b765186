"""Optimizers and schedules. Import it in place of `torch.optim`."""

from autodiff import marks

from . import lr_scheduler
from .first_order import SGD, Adadelta, Adagrad, Adam, Adamax, AdamW, RAdam, RMSprop
from .learned import LSTMOptimizer, LSTMRule, meta_train
from .minimization import minimize
from .optimizer import Optimizer
from .second_order import BFGS, DFP, LBFGS, Newton

marks.library(__file__, trusted=False)
