import numpy as np
import pytest

from autodiff import kernels
from autodiff.kernels.stencils import Patches, Stretch


def matrix(stencil):
    places, weights = stencil.taps()
    return np.einsum("it,itj->ij", weights, places[..., None] == np.arange(stencil.size))


@pytest.mark.parametrize("channels", [1, 8, 17, 32, 45])
@pytest.mark.parametrize("transposed", [False, True])
def test_resample(draw, close, channels, transposed):
    stencils = Stretch(3, 5, 0.6, "cubic"), Patches(5, 2, 1, 1, 3), Stretch(7, 3, 7 / 3, "linear", antialias=True)
    for some in (stencils, stencils[1:], stencils[1:2]):
        maps = [matrix(stencil).T if transposed else matrix(stencil) for stencil in some]
        want = x = draw(2, channels, *(along.shape[1] for along in maps))
        for along in maps:
            want = np.tensordot(want, along, (2, 1))
        y = kernels.resample(x, stencils=some, transposed=transposed)
        close(y, want)
        assert np.moveaxis(y, 1, -1).flags.c_contiguous


@pytest.mark.parametrize("channels", [1, 17, 45])
def test_blend(draw, close, rng, channels):
    x, weights, g, places = draw(2, 6, channels), draw(2, 7, 4), draw(2, 7, channels), rng.integers(6, size=(2, 7, 4))
    picks = (places[..., None] == np.arange(6)).astype(float)
    close(kernels.blend(x, weights, places), np.einsum("npti,npt,nic->npc", picks, weights, x))
    dx, dweights = kernels.blend_backward(g, x, weights, places)
    close(dx, np.einsum("npti,npt,npc->nic", picks, weights, g))
    close(dweights, np.einsum("npti,nic,npc->npt", picks, x, g))
