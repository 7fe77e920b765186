import numpy as np
import pytest

from autodiff import kernels
from autodiff.kernels.stencils import Patches, Shuffle, Stretch


def matrix(stencil):
    places, weights = stencil.taps()
    return np.einsum("it,itj->ij", weights, places[..., None] == np.arange(stencil.size))


@pytest.mark.parametrize("channels", [1, 8, 17, 32, 45])
@pytest.mark.parametrize("transposed", [False, True])
def test_resample(draw, close, channels, transposed):
    stencils = Stretch(3, 5, 0.6, "cubic"), Patches(5, 2, 1, 1, 3), Stretch(7, 3, 7 / 3, "linear", antialias=True)
    for some in (stencils, stencils[1:], stencils[1:2], (Stretch(2, 7, 2 / 7, "nearest"), stencils[1])):
        maps = [matrix(stencil).T if transposed else matrix(stencil) for stencil in some]
        want = x = draw(2, channels, *(along.shape[1] for along in maps))
        for along in maps:
            want = np.tensordot(want, along, (2, 1))
        y = kernels.resample(x, stencils=some, transposed=transposed)
        close(y, want)
        assert np.moveaxis(y, 1, -1).flags.c_contiguous


@pytest.mark.parametrize("channels", [1, 17, 45])
def test_blend(draw, close, rng, channels):
    x, weights, g, places = draw(2, channels, 6), draw(2, 4, 7), draw(2, channels, 7), rng.integers(6, size=(2, 4, 7))
    picks = (places[..., None] == np.arange(6)).astype(float)
    close(kernels.blend(x, weights, places), np.einsum("ntpi,ntp,nci->ncp", picks, weights, x))
    dx, dweights = kernels.blend_backward(g, x, weights, places)
    close(dx, np.einsum("ntpi,ntp,ncp->nci", picks, weights, g))
    close(dweights, np.einsum("ntpi,nci,ncp->ntp", picks, x, g))


@pytest.mark.parametrize("channels", [1, 17, 45])
def test_read_between(draw, close, channels):
    x, g, rows, columns = draw(2, channels, 3, 2), draw(2, channels, 20), draw(2, 20) * 2, draw(2, 20) * 2
    gaps = [np.arange(size) - places[..., None].astype(float) for places, size in ((rows, 3), (columns, 2))]
    down, across = ((1 - abs(gap)).clip(0) for gap in gaps)
    down_slope, across_slope = (np.sign(gap) * (abs(gap) < 1) for gap in gaps)
    close(kernels.read_between(x, rows, columns), np.einsum("ncij,npi,npj->ncp", x, down, across))
    dx, drows, dcolumns = kernels.read_between_backward(g, x, rows, columns)
    close(dx, np.einsum("ncp,npi,npj->ncij", g, down, across))
    close(drows, np.einsum("ncp,ncij,npi,npj->np", g, x, down_slope, across))
    close(dcolumns, np.einsum("ncp,ncij,npi,npj->np", g, x, down, across_slope))


def test_shuffle(draw, close):
    x, moves = draw(2, 30, 4), Shuffle((30, 4), (30, 4), (2, 3, 5), (1, 2, 0))
    y = kernels.shuffle(x, moves=moves)
    close(y, x.reshape(2, 2, 3, 5, 4).transpose(0, 2, 3, 1, 4).reshape(x.shape))
    close(kernels.shuffle(y, moves=moves.inverse()), x)
