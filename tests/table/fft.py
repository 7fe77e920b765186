"""Fourier transforms."""

import scipy.fft

from tests.table import Case
from tests.table.linalg import complex_normal


def case(name, values, length=None, dim=None, norm=None):
    arguments = (length, -1 if dim is None and not name.endswith("n") else dim, norm)
    return Case(
        f"fft {name} {arguments}",
        lambda lib, x: getattr(lib.fft, name)(x, *arguments),
        [values],
        lambda x: getattr(scipy.fft, name)(x, *arguments),
    )


CASES = [
    case("fft", (2, 3)),
    case("fft", complex_normal(3, 2), 4, 0, "ortho"),
    case("ifft", complex_normal(2, 4), 3),
    case("fft2", complex_normal(2, 3), (3, 2), (-2, -1), "forward"),
    case("ifftn", complex_normal(2, 1, 3)),
    case("rfft", (2, 4)),
    case("rfft", (4, 2), 5, 0, "forward"),
    case("rfftn", (3, 2, 2), (3, 4), (2, 0), "ortho"),
    case("irfft", complex_normal(2, 3)),
    case("irfft", complex_normal(2, 2), 5, 0, "ortho"),
    case("irfft2", complex_normal(3, 3), None, (1, 0), "forward"),
    case("irfftn", complex_normal(2, 2, 3), (3, 3)),
    case("hfft", complex_normal(2, 3), 5),
    case("hfftn", complex_normal(3, 2), None, None, "forward"),
    case("ihfft", (2, 4), None, None, "ortho"),
    case("ihfft2", (3, 3), None, (-2, -1)),
    Case("fft fftshift", lambda lib, x: lib.fft.fftshift(x), [(3, 4)], scipy.fft.fftshift),
    Case("fft ifftshift", lambda lib, x: lib.fft.ifftshift(x, -2), [(3, 2)], lambda x: scipy.fft.ifftshift(x, -2)),
    Case("fft frequencies", lambda lib: [f(8, 0.5) for f in (lib.fft.fftfreq, lib.fft.rfftfreq)], []),
]
