"""Recurrent networks built from other layers: Jordan's, and those that keep gradients from fading."""

import math
from collections.abc import Callable
from typing import Any

import autodiff as ad
from autodiff import Tensor, dtypes
from autodiff.core import Operand, as_operand
from autodiff.dtypes import DType

from .. import functional as F
from .. import init
from ..layers import packed_sequences as rnn
from ..layers.linear import Linear
from ..layers.recurrent import RNN, State
from ..module import Module
from ..utils import parametrizations, parametrize

__all__ = ["IRNN", "NRU", "JordanRNN", "OrthogonalRNN", "UnitaryRNN"]


class IRNN(RNN):
    """A ReLU `RNN` that starts with recurrent weights `scale` times the identity, and no bias (Le et al., 2015)."""

    def __init__(
        self, input_size: int, hidden_size: int, num_layers: int = 1, *, scale: float = 1.0, **options: Any
    ) -> None:
        self.scale = scale
        super().__init__(input_size, hidden_size, num_layers, "relu", **options)

    def reset_parameters(self) -> None:
        """Input weights are drawn with a deviation of 0.001, so that the state starts as their running sum."""
        for from_input, from_state, *biases in self.all_weights:
            init.normal_(from_input, std=0.001)
            init.eye_(from_state).data.mul_(self.scale)
            for bias in biases:
                init.zeros_(bias)


class OrthogonalRNN(RNN):
    """An `RNN` whose recurrent weights stay orthogonal or, with a `margin`, keep their singular values that near 1."""

    def __init__(self, *args: Any, margin: float = 0.0, **options: Any) -> None:
        super().__init__(*args, **options)
        self.margin = margin
        for name in [name for name in self._parameters if name.startswith("weight_hh")]:
            init.orthogonal_(getattr(self, name))
            if margin:
                parametrizations.near_orthogonal(self, name, margin)
            else:
                parametrizations.orthogonal(self, name)


class _Stepped(Module):
    """One layer that runs as ordinary ops. Its product with the input, `from_input`, is taken for all steps at once."""

    input_size: int
    batch_first: bool
    from_input: Linear
    _state_sizes: tuple[int, ...]

    def step(self, from_input: Tensor, *state: Tensor) -> tuple[Tensor, ...]:
        """The output, and then each part of the next state."""
        raise NotImplementedError

    def _initial(self, hx: State | None, batch: tuple[int, ...]) -> list[Tensor]:
        shapes = [(*batch, size) for size in self._state_sizes]
        if hx is None:
            return [self.from_input.weight.new_zeros(shape) for shape in shapes]
        state = [as_operand(part) for part in (hx if isinstance(hx, tuple | list) else [hx])]
        if (found := [part.shape for part in state]) != shapes:
            raise ValueError(f"{type(self).__name__}: expected a state with the shapes {shapes}, got {found}")
        return state

    def forward(self, input: Tensor, hx: State | None = None, lengths: Operand | None = None) -> tuple[Tensor, Any]:
        """The output at every step, and the final state, which has no axis for layers.

        The input is (T, B, input_size), (B, T, input_size) if `batch_first`, or (T, input_size), and the output is
        alike. Sample i ends after `lengths[i]` steps: its padding is ignored, and gives zeros.
        """
        name, x = type(self).__name__, as_operand(input)
        time = rnn.time_axis(x, self.input_size, self.batch_first, name)
        x = x.movedim(time, 0)
        state, outputs, active = self._initial(hx, x.shape[1:-1]), [], None
        if lengths is not None:
            limits = rnn.checked_lengths(lengths, len(x), math.prod(x.shape[1:-1]), name)
            active = (ad.arange(len(x))[:, None] < limits).reshape(*x.shape[:-1], 1).to(x.device)
            x = ad.where(active, x, 0)
        with parametrize.cached():
            for t, from_input in enumerate(self.from_input(x)):
                output, *new = self.step(from_input, *state)
                outputs.append(output if active is None else ad.where(active[t], output, 0))
                state = new if active is None else [ad.where(active[t], *pair) for pair in zip(new, state, strict=True)]
        return ad.stack(outputs, time), tuple(state) if len(state) > 1 else state[0]


class JordanRNN(_Stepped):
    """Feeds back its output in place of its hidden units: h = a(W x + U y + b), then y' = o(V h + c) (Jordan, 1986).

    The state is the last output, (B, output_size). By default, o is the identity.
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        output_size: int,
        activation: Callable = ad.tanh,
        output_activation: Callable | None = None,
        batch_first: bool = False,
        dtype: DType = None,
    ) -> None:
        self.input_size, self.hidden_size, self.output_size = input_size, hidden_size, output_size
        self.activation, self.output_activation = activation, output_activation
        self.batch_first, self._state_sizes = batch_first, (output_size,)
        self.from_input = Linear(input_size, hidden_size, dtype=dtype)
        self.from_output = Linear(output_size, hidden_size, bias=False, dtype=dtype)
        self.to_output = Linear(hidden_size, output_size, dtype=dtype)

    def step(self, from_input: Tensor, *state: Tensor) -> tuple[Tensor, ...]:
        y = self.to_output(self.activation(from_input + self.from_output(*state)))
        y = y if self.output_activation is None else self.output_activation(y)
        return y, y


class UnitaryRNN(_Stepped):
    """A complex state under a unitary matrix: z = U h + W x, then h' = relu(|z| + b) z / |z| (Arjovsky et al., 2016).

    U may be any unitary matrix. The output has 2 * hidden_size real features: the real parts of h, then the imaginary.
    """

    def __init__(self, input_size: int, hidden_size: int, batch_first: bool = False, dtype: DType = None) -> None:
        self.input_size, self.hidden_size = input_size, hidden_size
        self.batch_first, self._state_sizes = batch_first, (hidden_size,)
        self.bias = init.new_parameter(hidden_size, dtype=dtype)
        complex_dtype = dtypes.promote_types(self.bias.dtype, ad.complex64)
        self.from_input = Linear(input_size, hidden_size, bias=False, dtype=complex_dtype)
        self.weight_hh = init.unitary_(init.new_parameter(hidden_size, hidden_size, dtype=complex_dtype))
        parametrizations.unitary(self, "weight_hh")

    def step(self, from_input: Tensor, *state: Tensor) -> tuple[Tensor, ...]:
        z = from_input + F.linear(state[0], self.weight_hh)
        modulus = z.abs()
        h = z * (ad.relu(modulus + self.bias) / ad.where(modulus == 0, 1, modulus))
        return ad.cat([h.real, h.imag], -1), h


class NRU(_Stepped):
    """The non-saturating recurrent unit (Chandar et al., 2019): a memory m that changes by addition, with no gate.

    h' = relu(W x + U h + V m + b). From (x, h', m), each of `heads` heads computes an amount and a direction to write,
    and another pair to erase; with `rectified`, none is negative. The directions are slices of an outer product, with
    a 5-norm of 1, so heads * memory_size must be a square. The output is h, and the state is the pair (h, m).
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        memory_size: int = 64,
        heads: int = 4,
        rectified: bool = False,
        batch_first: bool = False,
        dtype: DType = None,
    ) -> None:
        if min(heads, memory_size) < 1 or math.isqrt(heads * memory_size) ** 2 != heads * memory_size:
            raise ValueError(f"NRU: heads * memory_size must be a positive square, got {heads} * {memory_size}")
        self.input_size, self.hidden_size, self.memory_size, self.heads = input_size, hidden_size, memory_size, heads
        self.rectified, self.batch_first, self._state_sizes = rectified, batch_first, (hidden_size, memory_size)
        # For writing and then for erasing: the amounts, and the two factors of the outer product.
        controls = 2 * (heads + 2 * math.isqrt(heads * memory_size))
        self.from_input = Linear(input_size, hidden_size + controls, dtype=dtype)
        self.to_hidden = Linear(hidden_size + memory_size, hidden_size, bias=False, dtype=dtype)
        self.to_controls = Linear(hidden_size + memory_size, controls, bias=False, dtype=dtype)

    def step(self, from_input: Tensor, *state: Tensor) -> tuple[Tensor, ...]:
        memory, side = state[1], math.isqrt(self.heads * self.memory_size)
        h = ad.relu(from_input[..., : self.hidden_size] + self.to_hidden(ad.cat(state, -1)))
        controls = from_input[..., self.hidden_size :] + self.to_controls(ad.cat([h, memory], -1))
        amounts, left, right = controls.unflatten(-1, (2, -1)).split([self.heads, side, side], -1)
        directions = (left[..., :, None] * right[..., None, :]).reshape(*amounts.shape, self.memory_size)
        if self.rectified:
            amounts, directions = ad.relu(amounts), ad.relu(directions)
        lengths = directions.norm(5, -1)
        written, erased = ((amounts / ad.where(lengths == 0, 1, lengths))[..., None] * directions).sum(-2).unbind(-2)
        return h, h, memory + written - erased
