"""Transforms, constraints and the registry beside PyTorch's, and what users' subclasses rely on."""

import importlib
import math
import pkgutil

import numpy as np
import pytest
from numpy.testing import assert_allclose

import autodiff as ad
from autodiff import distributions as D

TRANSFORMS = """\
AbsTransform()
AffineTransform(1, -2.0)
AffineTransform(s, -s, event_dim=1)
CatTransform([D.ExpTransform(), D.TanhTransform()], -1, [1, 2])
CatTransform([D.IndependentTransform(D.ExpTransform(), 1), D.TanhTransform()], -1, [2, 1])
ComposeTransform([D.TanhTransform(), D.StickBreakingTransform(), D.AffineTransform(0, 2)])
ComposeTransform([])
CorrCholeskyTransform()
CumulativeDistributionTransform(D.Laplace(s, 2))
ExpTransform()
IndependentTransform(D.SigmoidTransform(), 2)
LowerCholeskyTransform()
PositiveDefiniteTransform()
ComposeTransform([D.ExpTransform(), D.PowerTransform(-s)])
ReshapeTransform((3, 3), (9,))
SoftmaxTransform()
SoftplusTransform()
StackTransform([D.ExpTransform(), D.SigmoidTransform()], 0)
StickBreakingTransform()
biject_to(C.interval(-s, s))
biject_to(C.less_than(s))
biject_to(C.independent(C.greater_than_eq(2), 1))
biject_to(C.cat([C.real, C.unit_interval], -1, [2, 1]))
biject_to(C.stack([C.positive, C.half_open_interval(1, 3)]))
transform_to(C.simplex)
transform_to(C.positive_semidefinite)
""".splitlines()
X = np.random.default_rng(0).normal(size=(2, 3, 3))


def made(lib, text):
    names = {"D": lib.distributions, "C": lib.distributions.constraints, "s": lib.tensor(np.array([0.5, 1.5, 2]))}
    return eval(f"D.{text}", names)


@pytest.mark.parametrize("text", TRANSFORMS)
def test_transforms_agree_with_pytorch(text, torch):
    def facts(lib):
        transform, x = made(lib, text), lib.tensor(X, requires_grad=True)
        y = transform(x)
        values = [y, transform.inv(y)]
        if transform.bijective:
            values += [transform.log_abs_det_jacobian(x, y), transform.inv.log_abs_det_jacobian(y, x)]
            base = lib.distributions.Normal(x, 1.5)
            if "Cat" not in text and "cat" not in text:
                values.append(lib.distributions.TransformedDistribution(base, transform, False).log_prob(y))
        sum(value.sin().sum() for value in values).backward()
        shapes = tuple(transform.forward_shape(x.shape)), tuple(transform.inverse_shape(y.shape))
        dims = transform.domain.event_dim, transform.codomain.event_dim
        return [value.detach().numpy() for value in (*values, x.grad)], (shapes, dims, transform.bijective)

    (got, ours), (want, theirs) = facts(ad), facts(torch)
    assert ours == theirs
    for first, second in zip(got, want, strict=True):
        assert_allclose(first, second, rtol=1e-8, atol=1e-8, strict=True)


def test_constraints_agree_with_pytorch(torch):
    lower = np.tril(abs(X))
    values = [X, X.round(), abs(X) / abs(X).sum(-1, keepdims=True), lower, X @ X.mT, X + X.mT, np.eye(3), X * np.nan]
    values.append(lower / np.linalg.norm(lower, axis=-1, keepdims=True))
    texts = [
        name for name in D.constraints.__all__ if isinstance(getattr(D.constraints, name), D.constraints.Constraint)
    ]
    texts += ["integer_interval(0, 1)", "multinomial(2)", "half_open_interval(0, s)", "independent(C.positive, 2)"]
    assert set(D.constraints.__all__) == set(torch.distributions.constraints.__all__)
    for text in sorted({*texts} - {"dependent"}):
        ours, theirs = (made(lib, f"constraints.{text}") for lib in (ad, torch))
        assert (ours.is_discrete, ours.event_dim) == (theirs.is_discrete, theirs.event_dim), text
        for x in values:
            assert ours.check(ad.tensor(x)).tolist() == theirs.check(torch.tensor(x)).tolist(), text


def test_a_cache_inverts_what_has_rounded():
    p = D.TransformedDistribution(D.Normal(30.0, 1.0), D.TanhTransform(cache_size=1))
    for draw in (p.sample, p.rsample):
        y = draw((3,))
        assert (y == 1).all() and p.log_prob(y).isfinite().all()
    x = ad.tensor([30.0])
    both = D.ComposeTransform([D.TanhTransform(), D.AffineTransform(0, 2)]).with_cache()
    assert both.inv(both(x)) is x and both.inv.inv == both


def test_a_shared_scale_counts_for_each_element():
    x, transform = ad.ones(3), D.AffineTransform(0, ad.tensor(2.0), event_dim=1)
    assert_allclose(transform.log_abs_det_jacobian(x, transform(x)), math.log(8))


def test_extreme_arguments_keep_their_jacobians():
    x = ad.tensor([-60.0, 60.0, 0.0])
    assert_allclose(D.TanhTransform().log_abs_det_jacobian(x, x.tanh()), [math.log(4) - 120] * 2 + [0], atol=1e-5)
    for transform in (D.StickBreakingTransform(), D.CorrCholeskyTransform()):
        assert transform.log_abs_det_jacobian(x, transform(x)).isfinite()
    y = D.StickBreakingTransform()(x)
    assert_allclose(D.StickBreakingTransform().inv(y), x, atol=1e-4)


def test_every_name_is_at_pytorchs_path(torch):
    assert set(torch.distributions.__all__) <= set(D.__all__)
    for found in pkgutil.iter_modules(torch.distributions.__path__):
        ours, theirs = (importlib.import_module(f"{lib}.distributions.{found.name}") for lib in ("autodiff", "torch"))
        assert [name for name in theirs.__all__ if not hasattr(ours, name)] == []


@pytest.mark.aliased
def test_users_subclasses():
    import torch
    from torch.distributions import constraints, kl_divergence, transform_to
    from torch.distributions.exp_family import ExponentialFamily
    from torch.distributions.normal import Normal
    from torch.distributions.utils import broadcast_all, lazy_property

    class Rayleigh(ExponentialFamily):
        arg_constraints = {"scale": constraints.positive, "power": constraints.positive}  # noqa: RUF012
        support, _mean_carrier_measure = constraints.positive, 0

        def __init__(self, scale):
            (self.scale,) = broadcast_all(scale)
            super().__init__(self.scale.shape)

        @lazy_property
        def power(self):
            return self.scale**2

        @property
        def _natural_params(self):
            return (-0.5 / self.power,)

        def _log_normalizer(self, x):
            return -(-2 * x).log()

    p = Rayleigh(2.0)
    assert "power" not in vars(p) and p.power is p.power
    assert kl_divergence(p, Rayleigh(1.0)).item() == pytest.approx(3 - math.log(4))
    assert p.entropy().item() == pytest.approx(1 + math.log(4))
    with pytest.raises(ValueError, match="scale"):
        Rayleigh(-1.0)
    with pytest.raises(ValueError):
        p._validate_sample(torch.tensor(-1.0))

    class Named(Normal):
        def __init__(self, name):
            self.name = name
            super().__init__(0.0, 1.0)

    class Expandable(Named):
        def expand(self, batch_shape, _instance=None):
            new = self._get_checked_instance(Expandable, _instance)
            new.name = self.name
            return super().expand(batch_shape, new)

    with pytest.raises(NotImplementedError):
        Named("a").expand([2])
    wide = Expandable("a").expand([2])
    assert (wide.name, wide.sample().shape, wide.batch_shape.numel()) == ("a", (2,), 2)
    assert transform_to(Normal.arg_constraints["scale"])(torch.zeros(())) == 1
    assert constraints.is_dependent(torch.distributions.Uniform.support)
