"""Special functions that PyTorch lacks, or cannot differentiate in every argument."""

import numpy as np
import scipy.special
import scipy.stats

from autodiff.laws import counts, draws
from autodiff.laws.reals import Student
from autodiff.special.scipy_forms import FORMS
from tests.table import Case, integers, positive, uniform

SHARES = uniform(0.1, 0.9, 2)


def forms(title, names, inputs, *constants):
    """Functions of `scipy.special` that take the same arguments. The `constants` come first."""
    return Case(
        f"scipy.special {title}",
        lambda lib, *xs: tuple(FORMS[name](*constants, *xs) for name in names.split()),
        inputs,
        lambda *xs: tuple(getattr(scipy.special, name)(*constants, *xs) for name in names.split()),
        torch=False,
    )


def keyed_draws(lib, key):
    """With their key fixed, draws are a function of their parameters."""
    key, rates = key.double() / 9, key.double() + 1
    return draws._sampled(key, rates, sampler=counts._poisson_draws), draws._log_gammas(key, rates)


def keyed_draws_in_numpy(key):
    first, second = (np.random.Generator(np.random.SFC64()) for _ in range(2))
    for rng in (first, second):
        rng.bit_generator.state |= {"state": {"state": (key / 9).view(np.uint64)}}
        rng.bit_generator.random_raw(12)
    return first.poisson(key + 1), np.log(second.standard_gamma(key + 1))


CASES = [
    forms("of one number", "gamma rgamma loggamma gammasgn erfcinv dawsn expi exp1 ellipk ellipe exprel", [SHARES]),
    forms("of negative numbers", "ndtri_exp rgamma", [uniform(-0.9, -0.1, 2)]),
    forms("of two numbers", "beta betaln poch binom", [uniform(2, 3, 2), positive(2)]),
    forms("of an order", "jv yv iv ive kv kve hyp0f1", [positive(2)], 1.5),
    forms("hyp2f1", "hyp2f1", [SHARES], 0.5, 1, 2.5),
    forms("hyp1f1", "hyp1f1", [(2,)], 0.5, 2.5),
    forms("incomplete gamma", "gammaincc gammaincinv", [positive(2), SHARES]),
    forms("incomplete beta", "betainc betaincinv", [positive(1), positive(2), SHARES]),
    forms("Student", "stdtr stdtrit", [uniform(2, 5, 2), SHARES]),
    Case(
        "scipy.special zeta",
        lambda lib, n: FORMS["zeta"](n.double() + 2),
        [integers(5, 2)],
        lambda n: scipy.special.zeta(n + 2),
        torch=False,
    ),
    Case(
        "distributions StudentT density",
        lambda lib, df, x: Student(df).log_density(x),
        [lambda rng: rng.uniform([1, 40], [9, 90]), (2,)],
        lambda df, x: scipy.stats.t.logpdf(x, df),
        torch=False,
    ),
    Case("keyed draws", keyed_draws, [integers(9, 4)], keyed_draws_in_numpy, torch=False),
]
