"""Writes, aliases and lifetimes in a replay."""

import contextlib
import gc
import weakref

import numpy as np
import pytest

import autodiff as ad
import nn
import optim
from autodiff.compiler.compiled import EagerWarning
from tests.compiler.replays import assert_close, whole


@pytest.mark.parametrize("shape", [(1, 3), (0, 3), (2, 0)])
@pytest.mark.parametrize("write", ["y[1:] = 1.5", "y[1:] += x[:1]", "y[1:].mul_(2)", "y[1:].zero_()", "kept[1:] = 2"])
def test_a_write_to_no_elements_is_replayed(shape, write):
    scope = {}
    exec(f"def f(x, kept):\n    y = x * 2\n    {write}\n    return y + kept", scope)
    compiled = whole(scope["f"])
    for _ in range(2):
        x, kept = ad.randn(shape, requires_grad=True), ad.randn(shape)
        want = (2 * x.detach() + kept).numpy()
        got = compiled(x, kept)
        got.sum().backward()
        np.testing.assert_allclose(got.detach().numpy(), want, rtol=1e-6)
        np.testing.assert_array_equal(x.grad.numpy(), np.full(shape, 2))


def test_arguments_that_alias_each_other():
    def function(x, y):
        x += 1
        return x * y

    compiled = ad.compile(function)
    assert compiled(ad.ones(2), ad.ones(2)).tolist() == [2, 2]
    x = ad.ones(2)
    assert compiled(x, x).tolist() == [4, 4]
    with pytest.warns(EagerWarning, match="share"):
        assert compiled(x, x[:]).tolist() == [9, 9]
    assert compiled(ad.ones(2), ad.ones(2)).tolist() == [2, 2] and "uncompiled" not in compiled.explain()


def test_an_argument_in_another_physical_order_may_be_viewed_flat():
    compiled = whole(lambda x: x.flatten(1).mul_(2).sum())
    for n in range(3):
        x, want = (ad.arange(n, n + 12.0).reshape(2, 2, 3).transpose(1, 2) * 1 for _ in range(2))
        assert_close((compiled(x), x), (want.mul_(2).sum(), want))
    assert len(compiled._entries) == 1 and "uncompiled" not in compiled.explain()


def test_collating_sees_each_calls_values():
    compiled = whole(nn.data.default_collate)
    assert [compiled([ad.full((1,), n), ad.full((1,), -n)]).tolist() for n in (1, 2)] == [[[1], [-1]], [[2], [-2]]]


def test_a_recording_keeps_no_tensor_alive(request):
    gc.disable()
    request.addfinalizer(gc.enable)
    compiled, x, bystander = whole(lambda x: x * 2), ad.ones(5), ad.ones(5)
    compiled(x)
    arrays = [weakref.ref(x._array), weakref.ref(bystander._array)]
    del x, bystander
    assert [array() for array in arrays] == [None, None]


class Network(nn.Linear):
    @ad.compile
    def predict(self, x):
        return self.train()(x).relu()


@ad.compile
def train_any(model, optimizer, x):
    optimizer.zero_grad()
    model(x).sum().backward()
    optimizer.step()


@ad.compile
def predict_first(models, x):
    return models[0](x)


def train(model, x, last=lambda loss: None):
    optimizer = optim.Adam(model.parameters())

    @ad.compile
    def step(x):
        (loss := model(x).sum()).backward()
        optimizer.step()
        return last(loss)

    for _ in range(2):
        step(x)


def fail_in_a_replay(model, x):
    step = ad.compile(lambda labels: nn.functional.cross_entropy(model(x), labels))
    for label in (0, 9):
        step(ad.tensor([label]))


USES = {
    "step": train,
    "eager step": lambda model, x: train(model, x, lambda loss: loss.item()),
    "step that raises": lambda model, x: train(model, x, lambda loss: loss[5]),
    "replay that raises": fail_in_a_replay,
    "fullgraph refused": lambda model, x: whole(lambda: model(x).tolist())(),
    "module": lambda model, x: ad.compile(model)(x).sum().backward(),
    "bound method": lambda model, x: ad.compile(model.forward)(x).sum().backward(),
    "method": lambda model, x: [model.predict(x) for _ in range(2)],
    "argument": lambda model, x: train_any(model, optim.Adam(model.parameters()), x),
    "item of an argument": lambda model, x: predict_first([model], x),
    "user's op": lambda model, x: (
        ad.compile(lambda: ad.primitive(x=lambda g: g)(lambda x: x)(model(x)))().sum().backward()
    ),
}


@pytest.mark.filterwarnings("ignore::autodiff.compiler.compiled.EagerWarning")
@pytest.mark.parametrize("use", USES)
def test_a_dropped_model_is_freed_without_the_collector(use, request):
    def references():
        model = Network(3, 2)
        with contextlib.suppress(IndexError, RuntimeError):
            USES[use](model, ad.ones(1, 3))
        return [weakref.ref(part) for part in (model, model.weight, model.weight._array)]

    references()  # Numba leaves cycles, with the frames of its callers, when it compiles a kernel
    gc.disable()
    request.addfinalizer(gc.enable)
    assert [reference() for reference in references()] == [None] * 3


def test_a_function_that_outlives_its_models_keeps_up():
    compiled, x = ad.compile(lambda model, x: model(x)), ad.ones(3)
    for _ in range(3):
        model = nn.Linear(3, 2)
        assert_close([compiled(model, x) for _ in range(2)], [model(x)] * 2, 1e-6)


def test_results_that_alias_never_drift_apart_unseen():
    x = ad.ones(2, 2)
    whole(lambda x: x[0])(x).zero_()
    assert x.tolist() == [[0, 0], [1, 1]]
    y, row = whole(lambda x: (y := x * 2, y[0]))(x)
    row.add_(1)
    assert y.tolist() == [[1, 1], [2, 2]]
    with pytest.raises(RuntimeError, match="read-only"):
        whole(lambda x: ((y := x * 2)[:, 0], y[0]))(x)[1].add_(1)


def imported_twice():
    memory = np.zeros(4)
    return ad.from_dlpack(memory), ad.from_dlpack(memory)


def on_one_buffer():
    memory = bytearray(32)
    return ad.from_numpy(np.frombuffer(memory)), ad.from_numpy(np.frombuffer(memory))


def original_and_import():
    x = ad.zeros(4, dtype=ad.float64)
    return x, ad.from_dlpack(x.numpy())


def import_and_original():
    x = ad.zeros(4, dtype=ad.float64)
    return ad.from_numpy(np.from_dlpack(x)), x


@pytest.mark.parametrize("calls_apart", [0, 2])
@pytest.mark.parametrize("aliases", [imported_twice, on_one_buffer, original_and_import, import_and_original])
def test_a_write_shows_in_an_alias_that_came_through_another_library(aliases, calls_apart):
    add, (written, read) = ad.compile(lambda x, y: x.add_(1) + y), aliases()
    for n in range(1, calls_apart + 1):
        assert add(written, aliases()[1]).tolist() == [n] * 4
    with pytest.warns(EagerWarning, match="share"):
        assert add(written, read).tolist() == [2 * (calls_apart + 1)] * 4
    assert add(written, read).tolist() == [2 * (calls_apart + 2)] * 4


def test_large_results_of_python_steps_are_kept_and_not_copied():
    def function(z, x):
        w = (z * z).exp()
        first = w.abs() * x
        w += z
        return w, first + (w * z).real, z.resolve_conj() * 1

    compiled, results = ad.compile(function, fullgraph=True), []
    for seed in range(3):
        ad.manual_seed(seed)
        inputs = ad.randn(100, 100, dtype=ad.complex128).T, ad.randn(100, dtype=ad.float64)
        results.append((compiled(*inputs), function(*inputs)))
    for got, want in results:
        ad.testing.assert_close(got, want)
    assert compiled._entries[0].recording.program.arena_bytes < 100 * 100 * 16
