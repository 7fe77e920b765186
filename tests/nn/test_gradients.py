"""Clipping, penalties and flattening."""

import math

import numpy as np
import pytest

import autodiff as ad
from nn import utils

SHAPES = [(), (3, 2), (130, 131), (4,)]


def with_gradients(library, dtype="float32"):
    """Parameters with seeded gradients, but for the last, which has none."""
    rng = np.random.default_rng(0)

    def draw(shape):
        values = rng.normal(size=shape) + (1j * rng.normal(size=shape) if "complex" in dtype else 0)
        return library.tensor(np.asarray(values, dtype))

    parameters = [draw(shape).requires_grad_() for shape in SHAPES]
    for parameter in parameters[:-1]:
        parameter.grad = draw(tuple(parameter.shape))
    return parameters


def assert_same_gradients(ours, theirs):
    assert ours[-1].grad is None
    for mine, other in zip(ours[:-1], theirs[:-1], strict=True):
        np.testing.assert_allclose(mine.grad.numpy(), other.grad.numpy(), rtol=1e-5)


@pytest.mark.parametrize("dtype", ["float32", "float64", "complex128"])
@pytest.mark.parametrize("norm_type", [2, 1, 3.5, "inf"])
@pytest.mark.parametrize("max_norm", [0.5, 1e6])
def test_clipping_by_norm_matches_pytorch(torch, dtype, norm_type, max_norm):
    ours, theirs = with_gradients(ad, dtype), with_gradients(torch, dtype)
    held = ours[2].grad
    total = utils.clip_grad_norm_(iter(ours), max_norm, norm_type)
    expected = torch.nn.utils.clip_grad_norm_(theirs, max_norm, norm_type).numpy()
    np.testing.assert_allclose(total.numpy(), expected, rtol=1e-5, strict=True)
    assert_same_gradients(ours, theirs)
    assert ours[2].grad is held


def test_clipping_by_value_matches_pytorch(torch):
    ours, theirs = with_gradients(ad), with_gradients(torch)
    utils.clip_grad_value_(ours, 0.3)
    torch.nn.utils.clip_grad_value_(theirs, 0.3)
    assert_same_gradients(ours, theirs)


@pytest.mark.parametrize("scale", [1, 1e25])
def test_clipping_reaches_any_layout_and_survives_huge_gradients(rng, scale):
    arrays = [(scale * rng.normal(size=shape)).astype("float32") for shape in [(701, 303), (2, 6, 4, 6, 4, 6), (0, 3)]]
    views = [arrays[0].T, arrays[1][:, ::2, ::2, ::2, ::2, ::2], arrays[2]]
    norm = math.sqrt(sum(np.square(view, dtype="float64").sum() for view in views))
    expected = [view / norm for view in views]
    parameters = [ad.zeros(view.shape) for view in views]
    for parameter, view in zip(parameters, views, strict=True):
        parameter.grad = ad.from_numpy(view)
    assert utils.clip_grad_norm_(parameters, 1).item() == pytest.approx(norm, rel=1e-7)
    for view, clipped in zip(views, expected, strict=True):
        np.testing.assert_allclose(view, clipped, rtol=1e-6)


def test_a_compiled_step_clips_afresh(rng):
    def step(x):
        for parameter in parameters:
            parameter.grad = None
        sum((parameter * x).square().sum() for parameter in parameters).backward()
        return utils.clip_grad_norm_(parameters, 2), utils.parameters_to_vector([p.grad for p in parameters])

    parameters, compiled = with_gradients(ad), ad.compile(step)
    for x in ad.tensor([1, 3, 1e-3, 0.5, 1e-4, 2]):
        for found, expected in zip(compiled(x.clone()), step(x), strict=True):
            np.testing.assert_allclose(found.numpy(), expected.numpy(), rtol=1e-5)


def test_a_repeated_parameter_counts_once():
    w = ad.tensor([3.0, 4.0], requires_grad=True)
    utils.l2_penalty([w, w]).backward()
    assert utils.clip_grad_norm_([w, w], 1).item() == 5
    assert w.grad.tolist() == pytest.approx([0.6, 0.8])


def test_bad_input_changes_nothing():
    w = ad.zeros(2, requires_grad=True)
    assert utils.clip_grad_norm_(w, 1).item() == 0
    w.grad = ad.tensor([math.inf, 2.0])
    with pytest.raises(RuntimeError, match="non-finite"):
        utils.clip_grad_norm_(w, 1, error_if_nonfinite=True)
    for clip in (utils.clip_grad_norm_, utils.clip_grad_value_):
        with pytest.raises(ValueError, match="got -1"):
            clip(w, -1)
        with pytest.raises(TypeError, match="tuple"):
            clip([w, ("w", w)], 1)
        with pytest.warns(UserWarning, match="used up"):
            clip(iter([]), 1)
        for once in (x for x in [w]), filter(lambda x: x.requires_grad, [w]):
            list(once)
            with pytest.raises(ValueError, match="used up"):
                clip(once, 1)
    with pytest.raises(ValueError, match=r"\(2,\), got \(3,\)"):
        utils.vector_to_parameters(ad.ones(3), [w])
    assert (w.tolist(), w.grad.tolist()) == ([0, 0], [math.inf, 2])


@pytest.mark.parametrize("dtype", ["float64", "complex128"])
@pytest.mark.parametrize(("penalty", "power"), [(utils.l1_penalty, 1), (utils.l2_penalty, 2)])
def test_penalties_follow_their_formulas(penalty, power, dtype):
    parameters = with_gradients(ad, dtype)
    values = utils.parameters_to_vector(parameters).detach().numpy()
    total = penalty(parameters, 0.3)
    assert total.item() == pytest.approx(0.3 * (abs(values) ** power).sum() / power)
    slopes = utils.parameters_to_vector(ad.autograd.grad(total, parameters))
    np.testing.assert_allclose(slopes.numpy(), 0.3 * values * abs(values) ** (power - 2))


def test_a_vector_is_copied_in_and_out():
    parameters = [ad.zeros(2, 3).T.requires_grad_(), ad.zeros(0), ad.zeros(())]
    vector = ad.arange(7.0)
    utils.vector_to_parameters(vector, parameters)
    vector.zero_()
    assert parameters[0].tolist() == [[0, 1], [2, 3], [4, 5]]
    assert utils.parameters_to_vector(parameters).tolist() == list(range(7))
