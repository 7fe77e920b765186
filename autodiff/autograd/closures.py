"""Catching a `Function` that reads a transform's argument from outside its inputs, which would lose that gradient."""

from collections.abc import Callable, Sequence
from typing import Any

from autodiff.core.backward import feeds_on_transform
from autodiff.core.tape import tick
from autodiff.core.tensor import Tensor
from autodiff.inspection.observer import Application, Observer, tensors_in
from autodiff.transforms.custom import hidden_input_error


class HiddenInputs(Observer):
    """Looks on while the `forward` of the function `name` runs on `inputs`."""

    separates_layers = False

    def __init__(self, name: str, inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self.name, self.start, self.allowed = name, tick(), {None, *(x._node for x in inputs)}

    def on_op(self, application: Application, proceed: Callable[[], Any]) -> Any:
        for x in tensors_in(application.inputs):
            node = x._node
            if node not in self.allowed and node is not None and node.number < self.start:
                if feeds_on_transform([node]):
                    raise hidden_input_error(self.name)
                self.allowed.add(node)
        return proceed()
