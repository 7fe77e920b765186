"""Looking at tensors, graphs and running code. Everything here loads on first use."""

from autodiff.core.tensor import Tensor
from autodiff.ops.declare import method


@method
def _repr_html_(tensor: Tensor) -> str:
    from autodiff.inspection.tensors import as_html

    return as_html(tensor)
