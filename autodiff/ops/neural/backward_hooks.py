"""The op through which a module's backward hooks see, and may replace, several gradients at once."""

from collections.abc import Callable

from autodiff import kernels
from autodiff.core import Array, conjugated, primitive


def _show(g: tuple, report: Callable) -> list:
    shown = report([gradient if gradient is None else conjugated(gradient).clone() for gradient in g])
    return [gradient if gradient is None else conjugated(gradient).clone() for gradient in shown]


@primitive(joint=_show, structure="linear", batching="expand")
def watched(*arrays: Array, report: Callable) -> tuple:
    """Copies, whose gradients pass through `report` together."""
    return tuple(map(kernels.copy, arrays))
