"""Forward mode: `jvp`."""

from collections.abc import Callable, Sequence
from typing import Any

from autodiff import marks
from autodiff.transforms.boundary import as_argument, is_differentiable, like_inputs, matching, split_aux, to_tensor
from autodiff.transforms.levels import Forward, zeros_for
from autodiff.trees import leaves, refill

__all__ = ["jvp"]


@marks.transform
def jvp(
    f: Callable, xs: Sequence[Any], tangents: Sequence[Any], *, strict: bool = False, has_aux: bool = False
) -> tuple:
    """`f(*xs)`, its derivative along `tangents`, which have the form of `xs`, and then aux.

    With `strict`, an output that does not depend on `xs` is an error, instead of having the derivative 0.
    """
    if not isinstance(xs, tuple | list):
        raise TypeError(f"jvp: xs must be a tuple with the function's arguments, not a {type(xs).__name__}")
    directions = matching(tangents, xs, "jvp", "tangent")
    if all(direction is None for direction in directions):
        raise TypeError("jvp: no float or complex argument has a tangent")
    with Forward() as level:
        arguments = [
            x if direction is None else as_argument(level.lift(to_tensor(x).clone(), direction.clone()), x)
            for x, direction in zip(leaves(xs), directions, strict=True)
        ]
        out, aux = split_aux(f(*refill(xs, arguments)), has_aux, "jvp")
        values, found = level.unwrap(leaves(out))
        aux = refill(aux, level.unwrap(leaves(aux))[0])
    if strict and any(tangent is None for tangent in found):
        raise RuntimeError("jvp: an output does not depend on the arguments, which strict=True forbids")
    pushed = [
        (zeros_for(y) if tangent is None else tangent).clone() if is_differentiable(y) else None
        for y, tangent in zip(values, found, strict=True)
    ]
    result = refill(out, values), refill(out, pushed)
    return like_inputs((*result, aux) if has_aux else result, (xs, tangents))
