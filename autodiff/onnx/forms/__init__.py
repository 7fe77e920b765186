"""What each op is in ONNX. A form takes the op's inputs as values, and its options, which may hold sizes."""

from autodiff.onnx.forms import layers, pooling, recurrent, reductions
from autodiff.onnx.forms.indexing import written
from autodiff.onnx.forms.pointwise import formula_form
from autodiff.onnx.forms.table import FORMS

__all__ = ["FORMS", "formula_form", "written"]
