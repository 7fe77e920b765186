"""The table of ops in bfloat16 and float16: against float64 on the same numbers, and no worse than PyTorch."""

import contextlib
import re

import numpy as np
import pytest

import autodiff as ad
import nn  # noqa: F401 (it declares ops too)
from autodiff import dtypes
from autodiff.kernels import REGISTRY, tuning
from autodiff.trees import leaves
from tests.table import all_cases

# No complex number has 16-bit parts, the areas of boxes would overflow them, and the last adds a float32 matrix.
WIDENED = re.compile("fft|stft|adjoint|box_iou|distributions Multi")
REFUSED = re.compile("too coarse; convert with .float|parts must be float32 or float64")
# Several public ops in a row, or several outputs whose gradients add up. Each step rounds, as in PyTorch.
CHAINED = re.compile("distributions")
CASES = [case for case in all_cases() if {x.dtype.kind for x in case.arrays()} & {"f", "c"} == {"f"}]
# This one calls primitives directly, past the public functions that refuse 16-bit parts.
CASES = [case for case in CASES if case.name != "complex-views"]
each_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
NAMES = ["bfloat16", "float16"]


@pytest.fixture(params=["widened", pytest.param("native", marks=pytest.mark.large)])
def kernels(request, monkeypatch):
    """The native 16-bit kernels on inputs of any size, which take minutes to compile; or else none of them."""
    if request.param == "native":
        for name in [name for name in vars(tuning) if name.startswith("NATIVE_")]:
            monkeypatch.setattr(tuning, name, 1)
    for kernel in REGISTRY.values() if request.param == "widened" else ():
        entries = kernel.entries["cpu"]
        for dtype in dtypes.NARROW_FLOATS & entries.keys() if kernel.numpy else ():
            monkeypatch.delitem(entries, dtype)


def held(values, name):
    """The float64 values that are nearest to these in a 16-bit dtype."""
    return np.asarray(values).astype(name).astype(float)


def operands(lib, case, name, dtype, sample=0):
    arrays = case.arrays(sample=sample)
    return [lib.tensor(held(x, name)).to(dtype) if x.dtype.kind == "f" else lib.tensor(x) for x in arrays]


def value_and_gradients(lib, case, name, dtype):
    inputs = [x.requires_grad_(x.is_floating_point()) for x in operands(lib, case, name, dtype)]
    result, rng = case.call(lib, *inputs), np.random.default_rng(1)
    outputs = list(result) if isinstance(result, tuple | list) else [result]
    if tracked := [y for y in outputs if y.requires_grad]:
        lib.autograd.backward(tracked, [lib.tensor(held(rng.normal(size=y.shape), name)).to(y.dtype) for y in tracked])
    return outputs + [lib.zeros_like(x) if x.grad is None else x.grad for x in inputs if x.requires_grad]


def error(got, want, name, least=1e-30):
    """The largest, as a share of the largest value, in steps of the dtype. One rounding gives at most a half."""
    got, want = np.array(got.tolist()) + 0.0, np.array(want.tolist()) + 0.0
    differs = (got != want) & ~(np.isnan(got) & np.isnan(want))
    scale = np.abs(want[np.isfinite(want)]).max(initial=least)
    return np.abs(got[differs] - want[differs]).max(initial=0) / scale / ad.finfo(name).eps


def computed_or_refused(compute, case):
    try:
        return compute()
    except TypeError as problem:
        if not (REFUSED.search(str(problem)) and re.match("(scipy.)?linalg|complex|householder|ldl|inv_ex", case.name)):
            raise
        return None


@each_case
@pytest.mark.parametrize("name", NAMES)
def test_values_and_gradients(case, name, kernels, torch):
    want, theirs = value_and_gradients(ad, case, name, ad.float64), None
    with contextlib.suppress(RuntimeError, ValueError, UserWarning):
        theirs = value_and_gradients(torch, case, name, getattr(torch, name)) if case.torch else None
    if (got := computed_or_refused(lambda: value_and_gradients(ad, case, name, np.dtype(name)), case)) is None:
        assert theirs is None
        return
    for i, (ours, exact) in enumerate(zip(got, want, strict=True)):
        assert ours.dtype == (name if exact.dtype == ad.float64 else exact.dtype) or WIDENED.match(case.name)
        # A gradient may round an output that it reads, its terms, and their sum. Then chance decides who is nearer.
        allowed = 8 if CHAINED.match(case.name) else 1.5 if i >= len(got) - len(case.inputs) else 1
        assert error(ours, exact, name) <= max(allowed, error(theirs[i], exact, name) if theirs else 0), i


def transformed(case, name, dtype):
    """The tangents of the outputs, the gradients of a mix of the gradients, and the outputs for two samples at once."""
    inputs, others = (operands(ad, case, name, dtype, sample) for sample in range(2))
    moving = [i for i, x in enumerate(inputs) if x.is_floating_point()]
    point, direction = (tuple([xs[i] for i in moving]) for xs in (inputs, others))

    def f(*xs):
        outputs = case.call(ad, *(xs[moving.index(i)] if i in moving else x for i, x in enumerate(inputs)))
        return [y for y in leaves(outputs) if y.is_floating_point()]

    def slope(*xs):
        outputs, pullback = ad.vjp(f, *xs)
        seeds = [(ad.arange(y.numel()) % 3 - 0.5).reshape(y.shape).to(y.dtype) for y in outputs]
        return sum((g * d).sum() for g, d in zip(pullback(seeds), direction, strict=True))

    if not f(*point):
        return []
    results = [*ad.jvp(f, point, direction)[1], *ad.grad(slope, tuple(range(len(point))))(*point)]
    if case.vmap:
        results += ad.vmap(f, randomness="same")(*map(ad.stack, zip(point, direction, strict=True)))
    return results


@each_case
@pytest.mark.parametrize("name", [NAMES[0], pytest.param(NAMES[1], marks=pytest.mark.large)])
@pytest.mark.filterwarnings("ignore:grad. the result of slope does not depend")  # as that of a linear op
def test_forward_mode_second_order_and_vmap(case, name, kernels):
    got = computed_or_refused(lambda: transformed(case, name, np.dtype(name)), case)
    for i, (ours, exact) in enumerate(zip(got, transformed(case, name, ad.float64), strict=True) if got else ()):
        assert ours.dtype == name or WIDENED.match(case.name)
        assert error(ours, exact, name, least=1) <= 8, i


@pytest.mark.large
@pytest.mark.parametrize("case", [x for x in CASES if x.vmap and x.replays], ids=lambda case: case.name)
@pytest.mark.parametrize("name", NAMES)
def test_compiled_on_new_values(case, name):
    def outputs_and_gradients(*xs):
        outputs = leaves(case.call(ad, *xs))
        if tracked := [y for y in outputs if y.requires_grad]:
            ad.autograd.backward(tracked, [y.detach() for y in tracked])
        return [y.detach().clone() for y in outputs] + [x.grad for x in xs if x.grad is not None]

    def results(function, sample, dtype=name):
        inputs = operands(ad, case, name, np.dtype(dtype), sample)
        return function(*(x.requires_grad_(x.is_floating_point()) for x in inputs))

    if computed_or_refused(lambda: results(outputs_and_gradients, 0), case) is not None:
        compiled = ad.compile(outputs_and_gradients, fullgraph=True)
        for sample in range(2):
            plain = (results(outputs_and_gradients, sample, dtype) for dtype in (name, ad.float64))
            for ours, eager, exact in zip(results(compiled, sample), *plain, strict=True):
                # Fused steps round less often, so they may be far from the eager result, but not from the exact one.
                assert ours.dtype == eager.dtype and error(ours, exact, name) <= error(eager, exact, name) + 2
