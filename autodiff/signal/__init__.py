"""Signal processing: windows, and the short-time Fourier transform."""

from autodiff.signal import windows
from autodiff.signal.spectrograms import istft, stft

__all__ = ["istft", "stft", "windows"]
