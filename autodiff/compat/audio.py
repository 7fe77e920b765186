"""What torchaudio's compiled libraries would define. Its forced alignment and its transducer loss are left out."""

import inspect
from collections.abc import Callable

import numpy as np
from scipy.signal import lfilter

from autodiff.core import Tensor
from autodiff.library import Operator
from autodiff.ops.namespace import as_tensor


def _feed_back(signal: Tensor, flipped: Tensor, padded: Tensor) -> None:
    """Filter (batch, channels, time) by each channel's denominator, into `padded` after its leading zeros."""
    start = flipped.shape[1] - 1
    for channel, denominator in enumerate(flipped.numpy(force=True)[:, ::-1]):
        filtered = lfilter(np.ones(1, denominator.dtype), denominator, signal[:, channel].numpy(force=True))
        padded[:, channel, start:] = as_tensor(filtered)


def _overdrive(waveform: Tensor, clipped: Tensor, last_in: Tensor, last_out: Tensor, output: Tensor) -> None:
    """Mix (channels, time) with its clipped form, from which a one-pole filter has removed the offset."""
    state = (0.995 * last_out - last_in).numpy(force=True)[:, None]
    centred, _ = lfilter([1, -1], [1, -0.995], clipped.numpy(force=True), zi=state)
    output.copy_(0.5 * waveform + 0.75 * as_tensor(centred))


_KERNELS: dict[str, Callable] = {
    "_torchaudio::cuda_version": lambda: None,
    "_torchaudio::is_align_available": lambda: False,
    "torchaudio::_lfilter_core_loop": _feed_back,
    "torchaudio::_overdrive_core_loop": _overdrive,
}
for _name, _kernel in _KERNELS.items():
    Operator(_name, inspect.signature(_kernel)).register_kernel(None, _kernel)
