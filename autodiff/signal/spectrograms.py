"""The short-time Fourier transform and its inverse."""

from autodiff.core import Operand, Tensor, as_operand
from autodiff.errors import DtypeError, InputError
from autodiff.fft import fourier
from autodiff.ops.declare import op, require
from autodiff.ops.shape.joining import view_as_real
from autodiff.ops.shape.padding import pad
from autodiff.ops.shape.stride_tricks import _add_windows


def _framing(
    x: Tensor, n_fft: int, hop: int | None, length: int | None, window: Operand | None, name: str
) -> tuple[int, int, Tensor]:
    """The hop, the window's length, and the window in the middle of `n_fft` points."""
    hop, length = n_fft // 4 if hop is None else hop, n_fft if length is None else length
    if hop < 1 or not 0 < length <= n_fft:
        raise InputError(f"{name}: expected hop_length ≥ 1 and 0 < win_length ≤ n_fft, got {hop}, {length}, {n_fft}")
    window = x.real.new_ones(length) if window is None else as_operand(window)
    if window.shape != (length,):
        raise InputError(f"{name}: expected a window of win_length = {length} points, got shape {window.shape}")
    before = (n_fft - length) // 2
    return hop, length, window if length == n_fft else pad(window, (before, n_fft - length - before))


@op
def stft(
    input: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Operand | None = None,
    center: bool = True,
    pad_mode: str = "reflect",
    normalized: bool = False,
    onesided: bool | None = None,
    return_complex: bool | None = None,
    align_to_window: bool | None = None,
) -> Tensor:
    """The spectra (..., frequencies, frames) of frames of `n_fft` samples, `hop_length` apart, in signals (..., time).

    With `center`, the signal is padded so that frame t has its middle at t · hop_length. Real signals keep only the
    first n_fft // 2 + 1 frequencies unless `onesided` is false. `return_complex=False` adds an axis of the two parts.
    """
    if not input.ndim or (center and align_to_window is not None):
        raise InputError(f"stft: expected signals (..., time), and no align_to_window with center; got {input.shape}")
    hop, length, window = _framing(input, n_fft, hop_length, win_length, window, "stft")
    if center:
        input = pad(input, (n_fft // 2,) * 2, pad_mode)
    elif align_to_window:
        input = pad(input, ((n_fft - length) // 2,) * 2)
    if input.shape[-1] < n_fft:
        raise InputError(f"stft: a frame of {n_fft} samples does not fit in a signal of {input.shape[-1]}")
    frames = input.unfold(-1, n_fft, hop) * window
    if onesided and frames.is_complex():
        raise DtypeError("stft: a complex signal or window has no one-sided spectrum")
    transform = fourier.fft if frames.is_complex() or onesided is False else fourier.rfft
    spectra = transform(frames, norm="ortho" if normalized else None).mT
    return view_as_real(spectra).clone() if return_complex is False else spectra


@op
def istft(
    input: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Operand | None = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: int | None = None,
    return_complex: bool = False,
) -> Tensor:
    """The signals (..., time) whose `stft` is nearest to `input` (..., frequencies, frames), cut or padded to `length`.

    The windows must overlap so that each sample has some weight.
    """
    if not input.is_complex():
        raise DtypeError(f"istft: expected complex spectra, got {input.dtype}; use view_as_complex")
    is_half = input.shape[-2:-1] != (n_fft,) if onesided is None else onesided
    if input.shape[-2:-1] != (n_fft // 2 + 1 if is_half else n_fft,) or not input.numel():
        raise InputError(f"istft: shape {input.shape} is not (..., frequencies, frames) for n_fft = {n_fft}")
    hop, _, window = _framing(input, n_fft, hop_length, win_length, window, "istft")
    if (is_half and return_complex) or (window.is_complex() and not return_complex):
        raise InputError("istft: a complex signal needs return_complex=True, and spectra that are not one-sided")
    transform = fourier.ifft if return_complex else fourier.irfft
    frames = transform(input.mT, n_fft, norm="ortho" if normalized else None) * window
    count, start = input.shape[-1], n_fft // 2 if center else 0
    total = n_fft + hop * (count - 1)
    stop = total - start if length is None else start + length
    signal, weights = (
        _add_windows(pieces, dim=-1, step=hop, length=total)[..., start:stop]
        for pieces in (frames, (window * window).expand(count, n_fft))
    )
    require(abs(weights) >= 1e-11, weights, "istft: the windows must overlap so that their squares never sum to 0")
    return signal / weights if stop <= total else pad(signal / weights, (0, stop - total))
