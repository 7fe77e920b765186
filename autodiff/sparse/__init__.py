"""Sparse tensors, as in `torch.sparse`. Their time and memory follow the entries that they store.

`sparse_coo_tensor`, `sparse_csr_tensor` and `to_sparse` make one. An op that has no sparse form raises.
"""

from autodiff.sparse import forms as _forms
from autodiff.sparse.construction import (
    ByteTensor,
    CharTensor,
    DoubleTensor,
    FloatTensor,
    HalfTensor,
    IntTensor,
    LongTensor,
    ShortTensor,
    from_scipy,
)
from autodiff.sparse.products import addmm, mm, sampled_addmm
from autodiff.sparse.reductions import log_softmax, softmax, sum
from autodiff.sparse.tensor import SparseTensor
