"""The model's inputs: their names, and which of their axes are dynamic."""

import dataclasses
import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from autodiff.core import Tensor, as_operand
from autodiff.trees import REGISTERED, leaves, map_leaves


@dataclasses.dataclass(frozen=True)
class Dim:
    """A dynamic axis, for `dynamic_shapes`. Axes of one `name` have one length, from `min` to `max`.

    `Dim.AUTO` and `Dim.DYNAMIC` are axes without a name, and `Dim.STATIC` is a fixed one. `2 * dim + 1` is an axis too.
    """

    name: str = ""
    _: dataclasses.KW_ONLY
    min: int | None = None
    max: int | None = None

    AUTO: ClassVar["Dim"]
    DYNAMIC: ClassVar["Dim"]
    STATIC: ClassVar[None] = None

    def __call__(self, *, min: int | None = None, max: int | None = None) -> "Dim":
        return Dim(self.name, min=min, max=max)

    def __add__(self, n: int) -> "Dim":
        return Dim(f"{self.name} + {n}")

    def __sub__(self, n: int) -> "Dim":
        return Dim(f"{self.name} - {n}")

    def __mul__(self, n: int) -> "Dim":
        return Dim(f"{n}*{self.name}")

    __radd__, __rmul__ = __add__, __mul__


Dim.AUTO = Dim.DYNAMIC = Dim()


class Input(NamedTuple):
    """One tensor among the model's arguments, with its dynamic axes by their positions."""

    name: str
    example: Tensor
    axes: dict[int, Dim]
    # Its parameter's name, and the keys that lead to it in any dicts there.
    keys: tuple


def _is_input(x: Any) -> bool:
    return isinstance(x, Tensor | np.ndarray)


def keyed_inputs(tree: Any, keys: tuple = ()) -> Iterator[tuple[tuple, Any]]:
    """The tensors and arrays in a tree, each with the keys of the dicts that lead to it."""
    if isinstance(tree, dict | list | tuple) and type(tree) not in REGISTERED:
        for key, branch in tree.items() if isinstance(tree, dict) else enumerate(tree):
            yield from keyed_inputs(branch, (*keys, key) if isinstance(tree, dict) else keys)
    else:
        yield from ((keys, x) for x in leaves(tree) if _is_input(x))


def with_inputs(arguments: Any, tensors: Sequence[Tensor]) -> Any:
    """The model's arguments, with other tensors in place of the examples."""
    remaining = iter(tensors)
    return map_leaves(lambda x: next(remaining) if _is_input(x) else x, arguments)


def parameter_names(model: Any, count: int) -> list[str]:
    """The names of the parameters that take a model's first `count` arguments."""
    try:
        parameters = [*inspect.signature(getattr(model, "forward", model)).parameters.values()]
    except (TypeError, ValueError):
        parameters = []
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return [names[i] if i < len(names) else f"input_{i}" for i in range(count)]


def axes_of(given: Any, name: str, ndim: int) -> dict[int, Dim]:
    """One tensor's dynamic axes, from {position: name or Dim}, or a list of positions."""
    found = {}
    for axis, dim in given.items() if isinstance(given, Mapping) else dict.fromkeys(given or (), Dim()).items():
        if not isinstance(axis, int) or not -ndim <= axis < ndim:
            raise ValueError(f"onnx.export: {name} has {ndim} axes, so {axis!r} cannot be a dynamic one")
        if isinstance(dim, str | Dim):
            dim = Dim(dim) if isinstance(dim, str) else dim
            found[axis % ndim] = dataclasses.replace(dim, name=dim.name or f"{name}_{axis % ndim}")
        elif dim is not None and not isinstance(dim, int):
            raise TypeError(f"onnx.export: a dynamic axis of {name} is a name or a Dim, not {dim!r}")
    return found


def _spread(shapes: Any, argument: Any, name: str) -> list[Any]:
    """What `dynamic_shapes` holds for each tensor in an argument."""
    if _is_input(argument):
        return [dict(enumerate(shapes)) if isinstance(shapes, list | tuple) else shapes]
    if shapes is None or not any(map(_is_input, leaves(argument))):
        return [None] * sum(map(_is_input, leaves(argument)))
    if isinstance(argument, dict) and isinstance(shapes, dict) and shapes.keys() <= argument.keys():
        return [found for key, branch in argument.items() for found in _spread(shapes.get(key), branch, key)]
    branches = argument if isinstance(argument, list | tuple) else leaves(argument)
    if not isinstance(shapes, list | tuple) or len(shapes) != len(branches):
        raise ValueError(f"onnx.export: dynamic_shapes must have the form of {name}, but has {shapes!r} for it")
    return [found for pair in zip(shapes, branches, strict=True) for found in _spread(*pair, name)]


def inputs_of(named: dict[str, Any], names: Sequence[str], dynamic_axes: Mapping, dynamic_shapes: Any) -> list[Input]:
    """The tensors among a model's arguments, which are `named` after its parameters."""
    tensors, defaults = [], []
    for name, argument in named.items():
        own = [as_operand(x) for x in leaves(argument) if _is_input(x)]
        tensors += own
        defaults += [name] if _is_input(argument) else [f"{name}_{i}" for i in range(len(own))]
    if len(names) > len(tensors):
        raise ValueError(f"onnx.export: got {len(names)} input_names for {len(tensors)} tensors")
    names = [*names, *defaults[len(names) :]]
    if dynamic_shapes is None:
        shapes = [dynamic_axes.get(name) for name in names]
    elif isinstance(dynamic_shapes, dict) and not dynamic_shapes.keys() <= named.keys():
        if unknown := dynamic_shapes.keys() - set(names):
            raise ValueError(f"onnx.export: dynamic_shapes names {sorted(unknown)}, but the arguments are {[*named]}")
        shapes = _spread(dynamic_shapes, dict(zip(names, tensors, strict=True)), "the inputs")
    else:
        given = named if isinstance(dynamic_shapes, dict) else [*named.values()]
        shapes = _spread(dynamic_shapes, given, "the arguments")
    found = zip(names, tensors, shapes, keyed_inputs(named), strict=True)
    return [Input(name, x, axes_of(shape, name, x.ndim), keys) for name, x, shape, (keys, _) in found]


def lengths_of(inputs: Sequence[Input]) -> dict[Dim, int]:
    """The length of each dynamic axis in the example."""
    found: dict[str, tuple[Dim, int]] = {}
    for name, example, axes, _ in inputs:
        for axis, dim in axes.items():
            if (length := found.setdefault(dim.name, (dim, example.shape[axis]))[1]) != example.shape[axis]:
                raise ValueError(
                    f"onnx.export: the axes called {dim.name!r} must have one length, but the example has {length} "
                    f"and, in {name}, {example.shape[axis]}. Give them different names"
                )
    return dict(found.values())


def resized(inputs: Sequence[Input], lengths: Mapping[Dim, int]) -> list[Tensor]:
    """New tensors with other lengths along the dynamic axes, made of the examples' slices.

    Exact repeats could hide a wrong index, so each round starts one slice later, and fractions shrink at random.
    """
    by_name, tensors, rng = {dim.name: n for dim, n in lengths.items()}, [], np.random.default_rng(0)
    for _, example, axes, _ in inputs:
        x = example.detach().clone()
        for axis, dim in axes.items():
            places, have = np.arange(by_name[dim.name]), x.shape[axis]
            if not have:
                x = x.new_zeros((*x.shape[:axis], len(places), *x.shape[axis + 1 :]))
            elif len(places) != have:
                x = x.index_select(axis, as_operand((places + places // have) % have).to(x.device))
        if x.shape != example.shape and x.is_floating_point() and (x != x.round()).any():
            x = x * as_operand(rng.uniform(0.5, 1, x.shape)).to(x)
        tensors.append(x)
    return tensors
