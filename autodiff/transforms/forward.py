"""Forward mode: `jvp`."""

from collections.abc import Callable, Sequence
from typing import Any

from autodiff import dtypes, marks
from autodiff.core import Level, Node, Primitive, Tensor, backpropagate, each_output, snapshot, with_history
from autodiff.core.levels import pull_through
from autodiff.ops.shape.view_primitives import _expand, zeros_for
from autodiff.ops.tensors.ways_out import unmasked
from autodiff.transforms.boundary import as_argument, is_differentiable, like_inputs, matching, split_aux, to_tensor
from autodiff.transforms.custom import UserOp
from autodiff.trees.parameters import leaves, refill

__all__ = ["jvp"]


def _is_inexact(x: Any) -> bool:
    return x is not None and x.dtype in dtypes.INEXACT


class Forward(Level):
    """jvp: each tensor carries its tangent."""

    def process(self, op: Primitive, inputs: Sequence[Any], params: dict) -> Any:
        if op.composite is not None and op.tangent is None and op.structure is None:
            return op.composite(*inputs, **params)
        values, tangents = self.split(inputs)
        out = op(*values, **params)
        if not any(map(_is_inexact, out if isinstance(out, tuple) else [out])):
            return out

        def join(value: Tensor, tangent: Tensor | None) -> Tensor:
            if tangent is None or not _is_inexact(value):
                return value
            tangent = tangent.to(value.dtype)
            return self.lift(value, tangent if tangent.shape == value.shape else _expand(tangent, shape=value.shape))

        return each_output(join, out, self._push(op, values, tangents, out, params))

    def with_history(self, new: Tensor, old: Tensor) -> Tensor:
        values, (tangent, _) = self.unwrap([new, old])
        return with_history(*values) if tangent is None else self.lift(with_history(*values), tangent)

    @staticmethod
    def _push(op: Primitive, values: list, tangents: list, out: Any, params: dict) -> Any:
        moving = [i for i, tangent in enumerate(tangents) if tangent is not None]
        if op.tangent is not None:
            return op.tangent(tangents, out, *values, **params)
        if op.structure == "linear":
            pairs = zip(values, tangents, strict=True)
            return op(*(t if t is not None else zeros_for(x) if _is_inexact(x) else x for x, t in pairs), **params)
        if op.structure == "bilinear":
            terms = [op(*values[:i], tangents[i], *values[i + 1 :], **params) for i in moving]
        elif op.elementwise:
            terms = [op.rule(i)(tangents[i], (*values, out, None), params) for i in moving]
        else:
            return _transpose_rules(op, values, tangents, out, params)
        return sum(terms[1:], terms[0])


def has_tangent(x: Tensor) -> bool:
    """Whether a `jvp` under way differentiates x."""
    return x._trace is not None and (isinstance(x._trace.level, Forward) or has_tangent(x._trace.value))


def _transpose_rules(op: Primitive, values: list, tangents: list, out: Any, params: dict) -> Any:
    """The backward rules are linear in g, so their own gradient for g, at any g, is the forward rule."""
    leaves = [None if t is None else Node(None, (), (), None, t.shape, t.dtype) for t in tangents]
    nodes = op.record([x if x is None else snapshot(x) for x in values], leaves, params, out)
    nodes = nodes if isinstance(out, tuple) else [nodes]

    def pulled(*gradients: Any) -> tuple:
        roots, seeds = zip(*((node, g) for node, g in zip(nodes, gradients, strict=True) if node), strict=True)
        found = backpropagate(roots, seeds, create_graph=True, on_tensors=True)
        return tuple(leaf and found.get(leaf) for leaf in leaves)

    outputs = out if isinstance(out, tuple) else [out]
    seeds = [node and zeros_for(y) for node, y in zip(nodes, outputs, strict=True)]
    if isinstance(op, UserOp):  # whose rule may skip what is 0, or clip what is large
        seeds = [g if g is None else g + 2.0**-20 for g in seeds]
    found = pull_through(pulled, seeds, nodes, tuple(tangents))
    return tuple(found) if isinstance(out, tuple) else found[0]


@marks.transform
def jvp(
    func: Callable, primals: Sequence[Any], tangents: Sequence[Any], *, strict: bool = False, has_aux: bool = False
) -> tuple:
    """`func(*primals)`, its derivative along `tangents`, which have the form of `primals`, and then aux.

    With `strict`, an output that does not depend on `primals` is an error, instead of having the derivative 0.
    """
    if not isinstance(primals, tuple | list):
        raise TypeError(f"jvp: primals must be a tuple with the function's arguments, not a {type(primals).__name__}")
    directions = matching(tangents, primals, "jvp", "tangent")
    if all(direction is None for direction in directions):
        raise TypeError("jvp: no float or complex argument has a tangent")
    with Forward() as level:
        arguments = [
            x if direction is None else as_argument(level.lift(to_tensor(x).clone(), direction.clone()), x)
            for x, direction in zip(leaves(primals), directions, strict=True)
        ]
        out, aux = split_aux(unmasked(func, *refill(primals, arguments)), has_aux, "jvp")
        values, found = level.unwrap(leaves(out))
        aux = refill(aux, level.unwrap(leaves(aux))[0])
    if strict and any(tangent is None for tangent in found):
        raise RuntimeError("jvp: an output does not depend on the arguments, which strict=True forbids")
    pushed = [
        (zeros_for(y) if tangent is None else tangent).clone() if is_differentiable(y) else None
        for y, tangent in zip(values, found, strict=True)
    ]
    result = refill(out, values), refill(out, pushed)
    return like_inputs((*result, aux) if has_aux else result, (primals, tangents))
