"""Elman, LSTM and GRU layers, and their single steps."""

import functools
import itertools
import operator
from collections.abc import Iterable
from typing import Any

import autodiff as ad
from autodiff.core import Operand, Tensor, as_operand
from autodiff.devices import Device
from autodiff.dtypes import DType
from autodiff.extending import refuse_overrides
from autodiff.ops.neural.recurrent import GATES, recurrent_layer

from .. import init
from ..functional.dropouts import dropout
from ..module import Module
from . import packed_sequences as rnn

__all__ = ["GRU", "LSTM", "RNN", "GRUCell", "LSTMCell", "RNNBase", "RNNCell", "RNNCellBase"]

# The hidden state h, or an LSTM's pair (h, c).
State = Tensor | tuple[Tensor, Tensor]
_WEIGHTS = "weight_ih", "weight_hh", "bias_ih", "bias_hh", "weight_hr"
# The steps of PyTorch's `forward`, which sorts a packed batch and checks it in ways that have no counterpart here.
_PYTORCH_STEPS = (
    "permute_hidden", "check_forward_args", "check_input", "check_hidden_size", "get_expected_hidden_size",
    "get_expected_cell_size",
)  # fmt: skip


class _Recurrent(Module):
    """What layers and cells share. `_kind` is a key of GATES."""

    _kind: str

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "nonlinearity" in state:  # in PyTorch's pickles, it comes without `_kind`
            self._kind = self.nonlinearity

    def _set_sizes(self, input_size: int, hidden_size: int, bias: bool) -> None:
        if operator.index(input_size) < 1 or operator.index(hidden_size) < 1:
            raise ValueError(f"{type(self).__name__}: sizes must be positive, got {input_size} and {hidden_size}")
        self.input_size, self.hidden_size, self.bias = input_size, hidden_size, bias

    def _set_nonlinearity(self, nonlinearity: str) -> None:
        if nonlinearity not in ("tanh", "relu"):
            raise ValueError(f"{type(self).__name__}: nonlinearity must be 'tanh' or 'relu', got {nonlinearity!r}")
        self._kind = self.nonlinearity = nonlinearity

    def _add_weights(self, suffix: str, gates: int, features: int, proj_size: int, **placement: Any) -> None:
        rows = gates * self.hidden_size
        bias, projection = (rows,) if self.bias else None, (proj_size, self.hidden_size) if proj_size else None
        shapes = (rows, features), (rows, proj_size or self.hidden_size), bias, bias, projection
        for name, shape in zip(_WEIGHTS, shapes, strict=True):
            setattr(self, name + suffix, shape and init.new_parameter(*shape, **placement))

    def _split_state(self, hx: Any) -> tuple[Any, Any]:
        """h and c, either of which may be None."""
        paired = self._kind == "lstm"
        if hx is not None and (isinstance(hx, tuple | list) and len(hx) == 2) != paired:
            wanted = "a pair (h, c)" if paired else "one tensor"
            raise TypeError(f"{type(self).__name__}: the state must be {wanted}, got a {type(hx).__name__}")
        return hx if paired and hx is not None else (hx, None)

    def reset_parameters(self) -> None:
        """Draw every parameter uniformly within ±1/√hidden_size."""
        bound = self.hidden_size**-0.5
        for parameter in self.parameters():
            init.uniform_(parameter, -bound, bound)


class RNNBase(_Recurrent):
    """A stack of recurrent layers, with dropout between them. Each runs in one direction or in both."""

    def __init__(
        self,
        mode: str,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        device: Device = None,
        dtype: DType = None,
    ) -> None:
        super().__init__()
        name = type(self).__name__
        if mode not in ("LSTM", "GRU", "RNN_TANH", "RNN_RELU"):
            raise ValueError(f"{name}: mode must be 'LSTM', 'GRU', 'RNN_TANH' or 'RNN_RELU', got {mode!r}")
        self._kind = mode.lower().removeprefix("rnn_")
        self._set_sizes(input_size, hidden_size, bias)
        if num_layers < 1:
            raise ValueError(f"{name}: num_layers must be positive, got {num_layers}")
        if isinstance(dropout, bool) or not 0 <= dropout <= 1:
            raise ValueError(f"{name}: dropout must be a probability, got {dropout}")
        if proj_size and (self._kind != "lstm" or not 0 < proj_size < hidden_size):
            raise ValueError(f"{name}: proj_size is for an LSTM, and less than its hidden_size; got {proj_size}")
        self.num_layers, self.batch_first, self.dropout = num_layers, batch_first, float(dropout)
        self.bidirectional, self.proj_size = bidirectional, proj_size
        for layer in range(num_layers):
            features = (proj_size or hidden_size) * (2 if bidirectional else 1) if layer else input_size
            for suffix in self._suffixes(layer):
                self._add_weights(suffix, GATES[self._kind], features, proj_size, device=device, dtype=dtype)
        self.reset_parameters()

    def _suffixes(self, layer: int) -> tuple[str, ...]:
        return (f"_l{layer}", f"_l{layer}_reverse") if self.bidirectional else (f"_l{layer}",)

    def _weights(self, suffix: str) -> tuple:
        return tuple([getattr(self, name + suffix, None) for name in _WEIGHTS])

    @property
    def all_weights(self) -> list[list[Tensor]]:
        """The weights and biases of each layer and direction."""
        return [[getattr(self, name) for name in names] for names in self._all_weights]

    @functools.cached_property
    def mode(self) -> str:
        """PyTorch's name for the kind of layer: "LSTM", "GRU", "RNN_TANH" or "RNN_RELU"."""
        return self._kind.upper() if self._kind in ("lstm", "gru") else f"RNN_{self._kind.upper()}"

    # Code for PyTorch, such as that of weight dropout, reads these and assigns to them.
    @functools.cached_property
    def _all_weights(self) -> list[list[str]]:
        suffixes = itertools.chain.from_iterable(map(self._suffixes, range(self.num_layers)))
        names = [*itertools.compress(_WEIGHTS, (True, True, self.bias, self.bias, self.proj_size))]
        return [[name + suffix for name in names] for suffix in suffixes]

    @functools.cached_property
    def _flat_weights_names(self) -> list[str]:
        return [name for names in self._all_weights for name in names]

    @property
    def _flat_weights(self) -> tuple[Tensor, ...]:
        return tuple(getattr(self, name) for name in self._flat_weights_names)

    @_flat_weights.setter
    def _flat_weights(self, weights: Iterable[Tensor]) -> None:
        """Such code refreshes the list after it has replaced a weight, which here is never stale."""
        if any(given is not own for given, own in zip(weights, self._flat_weights, strict=True)):
            raise NotImplementedError("a recurrent layer reads its weights by name: assign to weight_hh_l0 and its kin")

    def flatten_parameters(self) -> None:
        """Does nothing: the kernels read the weights where they lie."""

    def _initial(self, state: Any, batch: tuple[int, ...], size: int) -> Any:
        """One (B, size) state, or None, for each layer and direction."""
        count = self.num_layers * (2 if self.bidirectional else 1)
        if state is None:
            return [None] * count
        state, shape = as_operand(state), (count, *batch, size)
        if state.shape != shape:
            raise ValueError(f"{type(self).__name__}: expected a state of shape {shape}, got {state.shape}")
        return (state if batch else state[:, None]).unbind()

    def _run(self, x: Tensor, hx: State | None, lengths: Operand | None, batched: bool = True) -> tuple[Tensor, Any]:
        """The output and the final state for x (T, B, input_size). States have no batch axis unless `batched`."""
        name, (h, c), batch = type(self).__name__, self._split_state(hx), x.shape[1:2] if batched else ()
        if lengths is not None:
            lengths = rnn.checked_lengths(lengths, x.shape[0], x.shape[1], name)
        hs, cs = self._initial(h, batch, self.proj_size or self.hidden_size), self._initial(c, batch, self.hidden_size)
        initial, results = zip(hs, cs, strict=True), []
        for layer in range(self.num_layers):
            if layer and self.dropout and self.training:
                x = dropout(x, self.dropout)
            for direction, suffix in enumerate(self._suffixes(layer)):
                h, c = next(initial)
                weights = self._weights(suffix)
                results.append(recurrent_layer(self._kind, name, x, h, c, weights, lengths, direction == 1))
            x = ad.cat([results[-2][0], results[-1][0]], -1) if self.bidirectional else results[-1][0]
        (_, hs, cs), join = zip(*results, strict=True), ad.stack if batched else ad.cat
        return x, (join(hs), join(cs)) if self._kind == "lstm" else join(hs)

    def forward(
        self, input: Tensor | rnn.PackedSequence, hx: State | None = None, lengths: Operand | None = None
    ) -> tuple[Any, Any]:
        """The last layer's output at every step, and the final state of every layer and direction.

        The input is (T, B, input_size), (B, T, input_size) if `batch_first`, (T, input_size) or a PackedSequence. The
        output is alike, with directions * hidden_size features. A state is (num_layers * directions, B, hidden_size),
        or an LSTM's pair of those. Sample i ends after `lengths[i]` steps: its padding is ignored, and gives zeros.
        """
        refuse_overrides(self, "forward", *_PYTORCH_STEPS)
        name = type(self).__name__
        if isinstance(input, rnn.PackedSequence):
            if lengths is not None or input.data.ndim != 2:
                raise ValueError(f"{name}: a PackedSequence needs data of shape (total, input_size), and no lengths")
            x, lengths = rnn.pad_packed_sequence(input)
            y, state = self._run(x, hx, lengths)
            return input._replace(data=y[rnn.positions(input)]), state
        x = as_operand(input)
        swapped = rnn.time_axis(x, self.input_size, self.batch_first, name) == 1
        if x.ndim == 2:
            y, state = self._run(x[:, None], hx, lengths, batched=False)
            return y[:, 0], state
        y, state = self._run(x.transpose(0, 1) if swapped else x, hx, lengths)
        return y.transpose(0, 1) if swapped else y, state


class RNN(RNNBase):
    """Elman layers: h' = a(W x + b + U h + b'), where a is tanh or ReLU. The other options are `RNNBase`'s."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        device: Device = None,
        dtype: DType = None,
    ) -> None:
        self._set_nonlinearity(nonlinearity)
        options = bias, batch_first, dropout, bidirectional
        mode = f"RNN_{nonlinearity.upper()}"
        super().__init__(mode, input_size, hidden_size, num_layers, *options, device=device, dtype=dtype)


class _Gated(RNNBase):
    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        device: Device = None,
        dtype: DType = None,
    ) -> None:
        options = bias, batch_first, dropout, bidirectional, proj_size, device, dtype
        super().__init__(self._kind.upper(), input_size, hidden_size, num_layers, *options)


class LSTM(_Gated):
    """Long short-term memory: c' = f c + i g and h' = o tanh(c'), with the gates stored in the order i, f, g, o.

    With `proj_size`, h' is projected to that size.
    """

    _kind = "lstm"


class GRU(_Gated):
    """Gated recurrent units: n = tanh(W x + b + r (U h + b')) and h' = (1 - z) n + z h, stored in the order r, z, n."""

    _kind = "gru"


class RNNCellBase(_Recurrent):
    """The weights of one step of a recurrent layer with `num_chunks` gates. A subclass defines `forward`."""

    def __init__(
        self, input_size: int, hidden_size: int, bias: bool, num_chunks: int, device: Device = None, dtype: DType = None
    ) -> None:
        super().__init__()
        self._set_sizes(input_size, hidden_size, bias)
        self._add_weights("", num_chunks, input_size, 0, device=device, dtype=dtype)
        self.reset_parameters()


class _Cell(RNNCellBase):
    """One step of a recurrent layer. For a whole sequence, the layer is faster than a loop over its cell."""

    def __init__(
        self, input_size: int, hidden_size: int, bias: bool = True, device: Device = None, dtype: DType = None
    ) -> None:
        super().__init__(input_size, hidden_size, bias, GATES[self._kind], device, dtype)

    def forward(self, input: Tensor, hx: State | None = None) -> Any:
        """The next state (B, hidden_size), or an LSTM's pair of those, from (B, input_size). B may be left out."""
        x, (h, c), name = as_operand(input), self._split_state(hx), type(self).__name__
        weights = self.weight_ih, self.weight_hh, self.bias_ih, self.bias_hh, None
        if x.ndim == 2:
            _, h, c = recurrent_layer(self._kind, name, x, h, c, weights)
            return h if c is None else (h, c)
        if x.ndim != 1:
            raise ValueError(f"{name}: expected an input with 1 or 2 axes, got shape {x.shape}")
        h, c = (None if state is None else ad.unsqueeze(state, 0) for state in (h, c))
        _, h, c = recurrent_layer(self._kind, name, x[None], h, c, weights)
        return h[0] if c is None else (h[0], c[0])


class RNNCell(_Cell):
    """One step of an `RNN`."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        nonlinearity: str = "tanh",
        device: Device = None,
        dtype: DType = None,
    ) -> None:
        self._set_nonlinearity(nonlinearity)
        super().__init__(input_size, hidden_size, bias, device, dtype)


class LSTMCell(_Cell):
    """One step of an `LSTM`."""

    _kind = "lstm"


class GRUCell(_Cell):
    """One step of a `GRU`."""

    _kind = "gru"
