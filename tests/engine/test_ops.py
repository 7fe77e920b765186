"""Every check, on every case in the table of ops."""

import dataclasses
import functools
import math
import types

import numpy as np
import pytest

import autodiff as ad
import nn  # noqa: F401 (it declares ops too)
from autodiff.autograd.finite_differences.checking import double_precision
from autodiff.core.handlers import Handler
from autodiff.core.tape import OPS
from autodiff.graph.deferral import deferred
from autodiff.kernels import tuning
from autodiff.kernels.draft import Draft
from autodiff.ops.routes import records
from autodiff.trees import leaves
from tests.table import all_cases, elementwise

CASES = all_cases()


FACTORIES = "arange eye full linspace logspace ones tensor tril_indices triu_indices zeros"


@pytest.fixture(autouse=True)
def on_device(device, monkeypatch):
    """With `--device cuda`, what the tests and the cases make is on the GPU, but not what the library makes."""
    if device != "cpu":
        lib = types.ModuleType("autodiff")
        vars(lib).update(vars(ad))
        for name in FACTORIES.split():
            setattr(lib, name, functools.partial(getattr(ad, name), device=device))
        monkeypatch.setitem(globals(), "ad", lib)


def cases(keep=lambda case: True, is_large=lambda case: False):
    kept = [pytest.param(case, marks=[pytest.mark.large] * is_large(case)) for case in filter(keep, CASES)]
    return pytest.mark.parametrize("case", kept, ids=lambda case: case.name)


def inexact(x):
    return x.dtype.kind in "fc"


def differentiable(case):
    return any(map(inexact, case.arrays()))


def values(result):
    return [
        np.asarray(x.detach().resolve_conj().numpy() if hasattr(x, "resolve_conj") else x) for x in detached(result)
    ]


def detached(result):
    return [
        x.detach() if hasattr(x, "detach") else x
        for x in leaves(tuple(result) if isinstance(result, tuple) else result)
    ]


def assert_same(got, want, tolerance=1e-9):
    for ours, theirs in zip(values(got), values(want), strict=True):
        assert ours.shape == theirs.shape
        np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance)


def value_and_gradients(lib, case, arrays, make=None):
    """The outputs, then the gradient of a fixed random mix of them for each float input."""
    inputs = [(make or lib.tensor)(x).requires_grad_(inexact(x)) for x in arrays]
    result, rng = case.call(lib, *inputs), np.random.default_rng(1)
    outputs = list(result) if isinstance(result, tuple | list) else [result]
    tracked = [y for y in outputs if y.requires_grad]
    seeds = []
    for y in values(tracked):
        real, imaginary = rng.standard_normal((2, *y.shape)).astype(np.float32)
        seeds.append(lib.tensor(np.asarray(real + 1j * imaginary if y.dtype.kind == "c" else real).astype(y.dtype)))
    if tracked:
        lib.autograd.backward(tracked, seeds)
    return outputs + [lib.zeros_like(x) if x.grad is None else x.grad for x in inputs if x.requires_grad]


@cases()
def test_has_an_oracle_and_matches_numpy(case):
    assert case.numpy or case.torch
    arrays = case.arrays()
    tensors = [ad.tensor(x) for x in arrays]
    result = case.call(ad, *tensors)
    assert_same(tensors, arrays, 0)
    assert all(y.device == x.device for x in tensors for y in leaves(result) if isinstance(y, ad.Tensor))
    if case.numpy:
        assert_same(result, case.numpy(*arrays))


@cases(lambda case: case.torch)
def test_matches_pytorch(case, torch):
    got, want = (value_and_gradients(lib, case, case.arrays()) for lib in (ad, torch))
    assert_same(got, want)
    assert [x.dtype for x in values(got)] == [x.dtype for x in values(want)]


@cases()
def test_short_routes_match_the_general_one(case):
    short = value_and_gradients(ad, case, case.arrays())
    with Handler():
        general = value_and_gradients(ad, case, case.arrays())
    assert_same(short, general, 1e-12)
    assert [(y.dtype, y.requires_grad) for y in short] == [(y.dtype, y.requires_grad) for y in general]


@cases()
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_records_give_the_bits_of_the_short_routes(case, dtype, eager_records, monkeypatch):
    """The records come from other values than those that they are then replayed on."""
    value_and_gradients(ad, case, case.arrays(dtype))
    replayed = value_and_gradients(ad, case, case.arrays(dtype, sample=1))
    monkeypatch.setattr(records, "replay", None)
    short = value_and_gradients(ad, case, case.arrays(dtype, sample=1))
    assert_same(replayed, short, 0)
    for got, want in zip(replayed, short, strict=True):
        assert (got.dtype, str(got.grad_fn), got._base is None) == (want.dtype, str(want.grad_fn), want._base is None)


@cases(differentiable)
def test_gradients_to_second_order(case):
    assert ad.gradcheck(lambda *xs: case.call(ad, *xs), [ad.tensor(x) for x in case.arrays()], order=2)


@cases(differentiable)
def test_float32_stays_float32(case):
    single, double = (value_and_gradients(ad, case, case.arrays(dtype)) for dtype in (np.float32, np.float64))
    assert_same(single, double, 1e-4)
    assert not {x.dtype for x in single} & {ad.float64, ad.complex128}


@cases()
@pytest.mark.parametrize("layout", ["spaced", pytest.param("reversed", marks=pytest.mark.large), "fortran"])
def test_layout_does_not_matter(case, layout, device):
    def strided(x):
        if layout == "fortran":
            return ad.tensor(x.T).T.clone()
        if device != "cpu":
            backwards = (slice(None, None, -1),) * x.ndim
            view = ad.tensor(np.stack([x, x], -1))[..., 0] if layout == "spaced" else ad.tensor(x[backwards])[backwards]
            return view.detach()
        return ad.from_numpy(
            np.stack([x, x], -1)[..., 0] if layout == "spaced" else np.asarray(np.flip(np.flip(x).copy()))
        )

    assert_same(value_and_gradients(ad, case, case.arrays(), strided), value_and_gradients(ad, case, case.arrays()))


@cases(lambda case: case.inputs)
def test_deferred_inputs(case, monkeypatch):
    """No op may look behind the stand-in of a value that is yet to be computed."""

    def call(lib, *inputs):
        with monkeypatch.context() as patch:
            patch.setattr(tuning, "FUSED_ELEMENTS", 1)
            inputs = [deferred(OPS["cast"], x.shape, x, dtype=x.dtype) if x.ndim else x for x in inputs]
        return case.call(lib, *inputs)

    waiting = dataclasses.replace(case, call=call)
    assert_same(*(value_and_gradients(ad, form, case.arrays()) for form in (waiting, case)))


@cases(is_large=lambda case: case not in elementwise.CASES)
def test_generated_kernels_agree_with_numpy(case, monkeypatch):
    def with_kernels_from(size):
        # Summing loops would double the kernels that the elementwise cases compile.
        others = [] if case in elementwise.CASES else ["SUMMED_ELEMENTS", "MERGED_INDICES"]
        for name in [name for name in vars(tuning) if name.startswith("NATIVE_")] + others:
            monkeypatch.setattr(tuning, name, size)
        return value_and_gradients(ad, case, case.arrays())

    assert_same(with_kernels_from(1), with_kernels_from(math.inf))


@cases(lambda case: case.empty)
def test_empty_inputs(case):
    arrays = [x[:0] for x in case.arrays()]
    results, full = value_and_gradients(ad, case, arrays), value_and_gradients(ad, case, case.arrays())
    assert [x.ndim for x in results] == [x.ndim for x in full] and not any(x.numel() for x in results)


@cases(differentiable)
def test_forward_mode(case):
    arrays, step = case.arrays(), 1e-6
    moving = [i for i, x in enumerate(arrays) if inexact(x)]
    directions = [case.arrays(sample=1)[i] for i in moving]

    def f(*xs):
        inputs = [xs[moving.index(i)] if i in moving else ad.tensor(x) for i, x in enumerate(arrays)]
        return [y for y in leaves(case.call(ad, *inputs)) if inexact(y)]

    def at(distance):
        return [ad.tensor(np.asarray(arrays[i] + distance * d)) for i, d in zip(moving, directions, strict=True)]

    value, tangent = ad.jvp(f, at(0), [ad.tensor(d) for d in directions])
    assert_same(value, f(*at(0)))
    assert_same(tangent, [(a - b) / (2 * step) for a, b in zip(f(*at(step)), f(*at(-step)), strict=True)], 1e-6)


@cases(lambda case: case.vmap and case.inputs)
def test_vmap_of_values_and_gradients(case):
    def f(*xs):
        floats = [i for i, x in enumerate(xs) if inexact(x)]

        def outputs(*moving):
            return leaves(case.call(ad, *(moving[floats.index(i)] if i in floats else x for i, x in enumerate(xs))))

        if not floats:
            return outputs()
        value, pullback = ad.vjp(lambda *moving: [y for y in outputs(*moving) if inexact(y)], *(xs[i] for i in floats))
        return [*outputs(*(xs[i] for i in floats)), *pullback(value)]

    samples, count = [case.arrays(sample=k) for k in range(3)], len(case.inputs)
    for mapped in {tuple(range(count)), *((i,) for i in range(count))}:
        rows = [[ad.tensor((sample if i in mapped else samples[0])[i]) for i in range(count)] for sample in samples]
        inputs = [ad.stack([row[i] for row in rows]) if i in mapped else rows[0][i] for i in range(count)]
        got = ad.vmap(f, tuple(0 if i in mapped else None for i in range(count)), randomness="same")(*inputs)
        assert_same(got, [ad.stack(column) for column in zip(*(f(*row) for row in rows), strict=True)])


def test_every_op_is_in_the_table(device):
    if device != "cpu":
        pytest.skip("some ops have no GPU form")
    reached = set()

    class Noting(Handler):
        def apply(self, op, inputs, params, proceed):
            reached.add(op.name)
            result = proceed(op, inputs, params)
            arrays = [x._array for x in inputs if isinstance(x, ad.Tensor)]
            aliases = any(np.shares_memory(y._array, x) for y in leaves(result) if y is not None for x in arrays)
            assert op.view or op.writes or not aliases, f"{op.name} is no view, yet returns its input's memory"
            return result

    with Noting(), double_precision():
        for case in CASES:
            inputs = [ad.tensor(x, requires_grad=inexact(x)) for x in case.arrays()]
            tracked = [y for y in leaves(case.call(ad, *inputs)) if y.requires_grad]
            ad.autograd.backward(tracked, [ad.ones_like(y) for y in tracked], create_graph=True)
    assert OPS.keys() - reached == set()


@cases(lambda case: case.vmap and case.replays and case.inputs)
@pytest.mark.parametrize("steps", ["python", pytest.param("native", marks=pytest.mark.large)])
def test_compiled_on_new_values(case, steps, monkeypatch):
    if steps == "python":
        # This still shows that no op freezes a value, without the minutes that the kernels take to compile.
        add = Draft.add
        monkeypatch.setattr(Draft, "add", lambda draft, *args: add(draft, *args[:3], False, *args[4:]))

    def outputs_and_gradients(*xs):
        outputs = leaves(case.call(ad, *xs))
        tracked = [y for y in outputs if y.requires_grad]
        if tracked:
            ad.autograd.backward(tracked, [y.detach() for y in tracked])
        return [y.detach().clone() for y in outputs] + [x.grad for x in xs if x.grad is not None]

    compiled = ad.compile(outputs_and_gradients, fullgraph=True)
    for sample in range(2):
        inputs = ([ad.tensor(x, requires_grad=inexact(x)) for x in case.arrays(sample=sample)] for _ in range(2))
        assert_same(compiled(*next(inputs)), outputs_and_gradients(*next(inputs)))
