"""Optimizers and schedules. Import it in place of `torch.optim`."""

from autodiff import marks
from autodiff.lazy import lazy_names

from . import lr_scheduler
from .first_order import SGD, Adadelta, Adagrad, Adam, Adamax, AdamW, RAdam, RMSprop
from .learned import LSTMOptimizer, LSTMRule, meta_train
from .minimization import minimize
from .optimizer import Optimizer
from .second_order import BFGS, DFP, LBFGS, Newton
from .structured import Adafactor, Muon, SparseAdam
from .variants import ASGD, NAdam, Rprop

marks.library(__file__, trusted=False)
__getattr__, __dir__ = lazy_names(globals(), {"swa_utils": f"{__name__}.swa_utils"})
