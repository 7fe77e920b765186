"""PyTorch's `_foreach_` functions, which apply an op to each tensor of a list. Hand-written optimizers call them."""

from collections.abc import Callable
from typing import Any

from autodiff.core import Tensor
from autodiff.errors import InputError
from autodiff.ops.pointwise.arithmetic import pow
from autodiff.ops.reduce.statistics import vector_norm

# These have both forms, as `_foreach_abs` and `_foreach_abs_`.
_METHODS = """
    abs acos add asin atan ceil clamp_max clamp_min cos cosh div erf erfc exp expm1 floor frac lerp lgamma log log10
    log1p log2 mul neg reciprocal round rsqrt sigmoid sign sin sinh sqrt sub tan tanh trunc
"""
# What a list of values is called, where one value has another name.
_PLURALS = {"scalars": "value", "scalar": "value", "weights": "weight", "tensors1": "end"}
__all__: list[str] = []


def _declare(name: str, action: Callable) -> None:
    """`_foreach_name`: a list among its arguments has an item for each call of `action`, and the rest serve in all."""

    def foreach(*args: Any, **kwargs: Any) -> Any:
        lengths = {len(arg) for arg in (*args, *kwargs.values()) if isinstance(arg, list | tuple)}
        if len(lengths) != 1 or 0 in lengths:
            raise InputError(f"_foreach_{name}: expected lists of one length above 0, got lengths {sorted(lengths)}")
        count, keywords = lengths.pop(), [_PLURALS.get(keyword, keyword) for keyword in kwargs]
        columns = [arg if isinstance(arg, list | tuple) else [arg] * count for arg in (*args, *kwargs.values())]
        rows = zip(*columns, strict=True)
        results = tuple(
            [action(*row[: len(args)], **dict(zip(keywords, row[len(args) :], strict=True))) for row in rows]
        )
        return args[0] if name.endswith("_") else results

    foreach.__name__ = foreach.__qualname__ = f"_foreach_{name}"
    foreach.__doc__ = f"`{name}` for each tensor of a list. Other arguments are lists as long, or serve for all."
    globals()[foreach.__name__] = foreach
    __all__.append(foreach.__name__)


def _method(name: str) -> Callable:
    """Looks the method up on each tensor, which may be of a subclass."""
    return lambda tensor, *args, **kwargs: getattr(tensor, name)(*args, **kwargs)


def _declare_scaled(name: str) -> None:
    """`addcmul` and its kin, whose factors may also come as one vector."""
    _declare(name, lambda x, tensor1, tensor2, value=1: getattr(x, name)(tensor1, tensor2, value=value))
    for_lists = globals()[f"_foreach_{name}"]

    def foreach(*args: Any, **kwargs: Any) -> Any:
        def listed(arg: Any) -> Any:
            return arg.tolist() if isinstance(arg, Tensor) and arg.ndim else arg

        return for_lists(*map(listed, args), **{keyword: listed(arg) for keyword, arg in kwargs.items()})

    foreach.__name__, foreach.__doc__ = for_lists.__name__, for_lists.__doc__
    globals()[foreach.__name__] = foreach


for _name in _METHODS.split():
    _declare(_name, _method(_name))
    _declare(f"{_name}_", _method(f"{_name}_"))
for _name in ("clone", "copy_", "max", "mm", "pow_", "zero_"):
    _declare(_name, _method(_name))
for _name, _same in (("maximum", "clamp_min"), ("minimum", "clamp_max")):
    _declare(_name, _method(_same))
    _declare(f"{_name}_", _method(f"{_same}_"))
for _name in ("addcdiv", "addcdiv_", "addcmul", "addcmul_"):
    _declare_scaled(_name)
_declare("pow", pow)
_declare("norm", lambda x, ord=2, dtype=None: vector_norm(x, ord, dtype=dtype))
_declare("powsum", lambda x, ord=2, dtype=None: (abs(x).to(dtype) ** ord).sum())
