"""A function of tensors as one of real vectors: its inputs lie end to end, and so do its outputs."""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from autodiff import dtypes
from autodiff.autograd.engine import grad
from autodiff.autograd.finite_differences.slopes import EPSILON
from autodiff.core import Tensor, wrap
from autodiff.kernels import to_host
from autodiff.ops.index.writes import undoing_writes
from autodiff.transforms.forward import jvp
from autodiff.transforms.reverse import vjp


def flatten(tensors: Sequence[Tensor]) -> np.ndarray:
    """One float64 vector, in which a complex element is two real ones."""
    arrays = [np.ravel(to_host(x._values("gradcheck"))) for x in tensors]
    parts = [x.astype(complex).view(float) if x.dtype in dtypes.COMPLEX else x for x in arrays]
    return np.concatenate([np.zeros(0), *parts])


def random_vector(rng: np.random.Generator, size: int) -> np.ndarray:
    """A direction that leaves no element out."""
    return rng.uniform(0.5, 1.5, size) * rng.choice([-1, 1], size)


class Layout:
    """Where each of some named tensors lies in a real vector."""

    def __init__(self, tensors: dict[str, Tensor]) -> None:
        self.names = list(tensors)
        self._forms = [(complex if x.dtype in dtypes.COMPLEX else float, x.shape, x.device) for x in tensors.values()]
        sizes = [x.numel() * (2 if x.dtype in dtypes.COMPLEX else 1) for x in tensors.values()]
        self.spans = [slice(*ends) for ends in itertools.pairwise(itertools.accumulate(sizes, initial=0))]
        self.size = sum(sizes)

    def tensors(self, vector: np.ndarray) -> list[Tensor]:
        """The inverse of `flatten`."""
        return [
            wrap(vector[span].view(dtype).reshape(shape).copy()).to(device)
            for span, (dtype, shape, device) in zip(self.spans, self._forms, strict=True)
        ]

    def unit(self, index: int) -> np.ndarray:
        """The vector with 1 at `index` and 0 elsewhere."""
        return np.eye(1, self.size, index)[0]

    def typical(self, vector: np.ndarray) -> np.ndarray:
        """For each element, the median size of the nonzero ones in its tensor, or 1 if there are none."""
        sizes = np.ones(self.size)
        for span in self.spans:
            if len(nonzero := vector[span][vector[span] != 0]):
                sizes[span] = np.median(abs(nonzero))
        return sizes

    def describe(self, index: int) -> str:
        """The tensor and the position of an element, for a message."""
        which = next(i for i, span in enumerate(self.spans) if index < span.stop)
        dtype, shape, _ = self._forms[which]
        element, part = divmod(index - self.spans[which].start, 2 if dtype is complex else 1)
        suffix = (" (real part)", " (imaginary part)")[part] if dtype is complex else ""
        return f"{self.names[which]} at {tuple(map(int, np.unravel_index(element, shape)))}{suffix}"


def _pull(outputs: Sequence[Tensor], xs: Sequence[Tensor], seeds: Sequence[Tensor], create_graph: bool) -> list[Tensor]:
    tracked = [i for i, y in enumerate(outputs) if y.requires_grad]
    ys, gs = [outputs[i] for i in tracked], [seeds[i] for i in tracked]
    return list(grad(ys, xs, gs, retain_graph=True, create_graph=create_graph, materialize_grads=True))


class FlatFunction:
    """`f`, from tensors to a list of tensors, near the point `variables`. Its derivative is the `order`th one.

    `quick` gives the same values as `f`, without a graph.
    """

    def __init__(
        self, f: Callable, variables: dict[str, Tensor], order: int = 1, quick: Callable | None = None
    ) -> None:
        self.f, self.order, self._quick = f, order, quick or f
        self.inputs, self.point = Layout(variables), flatten(list(variables.values()))
        with undoing_writes():
            ys = self._quick(*self._tracked(self.point))
            self.value = flatten(ys)
        self.rounding = EPSILON * abs(self.value)
        self.outputs = Layout({f"{'output' if order == 1 else 'gradient'} {i}": y for i, y in enumerate(ys)})
        # The size of each input element, to which its steps are in proportion.
        self.scales = np.where(self.point == 0, self.inputs.typical(self.point).clip(max=1), abs(self.point))
        self.scales = np.nan_to_num(self.scales, nan=1, posinf=1).clip(min=1e-250)

    def _tracked(self, point: np.ndarray) -> list[Tensor]:
        return [x.requires_grad_() for x in self.inputs.tensors(point)]

    def change(self, offset: np.ndarray) -> np.ndarray:
        """How the outputs change when `offset` is added to the point; NaN if that leaves the function's domain."""
        try:
            with undoing_writes():
                moved = flatten(self._quick(*self._tracked(self.point + offset)))
            return moved.reshape(self.value.shape) - self.value
        except Exception:  # `f` ran at the point itself, so it is the step that it refuses
            return np.full_like(self.value, np.nan)

    def difference(self, direction: np.ndarray, step: float) -> np.ndarray:
        """The Jacobian times `direction`, by a central difference."""
        return (self.change(step * direction) - self.change(-step * direction)) / (2 * step)

    def forward(self, direction: np.ndarray) -> np.ndarray:
        """The Jacobian times `direction`, by forward mode."""
        with undoing_writes():
            return flatten(jvp(self.f, self.inputs.tensors(self.point), self.inputs.tensors(direction))[1])

    def backward(self, seeds: Iterable[np.ndarray], create_graph: bool = False) -> np.ndarray:
        """A row for each of `seeds`: that gradient of the outputs times the Jacobian, by reverse mode."""
        with undoing_writes():
            xs = self._tracked(self.point)
            ys = self.f(*xs)
            rows = [flatten(_pull(ys, xs, self.outputs.tensors(seed), create_graph)) for seed in seeds]
        return np.reshape(rows, (len(rows), self.inputs.size))

    def gradient(self, seed: np.ndarray) -> "FlatFunction":
        """This function's gradient, as a function of the inputs and of the outputs' gradient `seed`."""
        count = len(self.inputs.names)

        def derivative(*args: Tensor, create_graph: bool = True) -> list[Tensor]:
            if args[0]._trace is None:
                return _pull(self.f(*args[:count]), args[:count], args[count:], create_graph)
            return list(vjp(self.f, *args[:count])[1](args[count:]))

        names = [*self.inputs.names, *(f"the order-{self.order} seed of {name}" for name in self.outputs.names)]
        tensors = [*self.inputs.tensors(self.point), *self.outputs.tensors(seed)]
        variables = dict(zip(names, tensors, strict=True))
        return FlatFunction(derivative, variables, self.order + 1, functools.partial(derivative, create_graph=False))
