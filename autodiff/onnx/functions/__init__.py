"""The public functions that take sizes, or whose results' sizes depend on values.

Ops are given plain numbers, so a size would be lost on its way down through a function's checks. The functions here
take over such calls. Each is given the tracer, the library's own function, and its arguments.
"""

from autodiff.onnx.functions import layers, shapes
from autodiff.onnx.functions.factories import DRAWS
from autodiff.onnx.functions.indexing import broadcast_shape
from autodiff.onnx.functions.table import TAKEN, with_tensors

__all__ = ["DRAWS", "TAKEN", "broadcast_shape", "with_tensors"]
