"""The engine. Each file imports only those before it: tape, modes, handlers, storage, tensor, gradients, backward,
levels, dispatch, op.
"""

from autodiff.core.backward import Pause, Sweep, backpropagate, feeds_on_transform, leading_to
from autodiff.core.gradients import Partial, Piece, Total, conjugated, sum_to
from autodiff.core.handlers import ArrayOp, Handler, array_op, copy_array, without
from autodiff.core.levels import Level, each_output, with_history
from autodiff.core.modes import anywhere, mode, using
from autodiff.core.op import Primitive, primitive, saved_tensors
from autodiff.core.storage import (
    Storage,
    all_writable,
    become,
    origin,
    refresh,
    replay,
    share,
    storage_of,
    writable,
)
from autodiff.core.tape import OPS, Node, Op, nodes_behind, tick, writes
from autodiff.core.tensor import Operand, Tensor, Trace, as_operand, own_attributes, snapshot, wrap
from autodiff.kernels.arrays import Array
