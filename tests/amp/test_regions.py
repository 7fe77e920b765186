"""Where autocast holds, and what it shares."""

import ctypes
import threading
import weakref

import numpy as np
import pytest

import autodiff as ad
import nn
from autodiff.core import nodes_behind
from autodiff.ops import casting
from autodiff.trees import leaves

F = nn.functional


def product_dtype():
    return (ad.ones(2, 2) @ ad.ones(2, 2)).dtype


def test_regions_nest_as_in_pytorch(torch):
    def states(lib):
        def look():
            dtypes = (lib.ones(2, 2) @ lib.ones(2, 2)).dtype, lib.get_autocast_dtype("cpu")
            flags = lib.is_autocast_enabled("cpu"), lib.is_autocast_enabled(), lib.is_autocast_cache_enabled()
            seen.append([*(str(dtype).removeprefix("torch.") for dtype in dtypes), *flags])

        seen = []
        decorated = lib.autocast("cpu")(look)
        with lib.autocast("cpu", lib.float16, cache_enabled=False):
            look()
            with lib.autocast("cpu", enabled=False):
                look()
                with lib.amp.autocast(device_type="cpu"):
                    look()
            with lib.autocast("cuda", enabled=False):
                look()
            decorated()
            lib.set_autocast_enabled("cpu", False)
            look()
            lib.set_autocast_dtype("cpu", lib.bfloat16)
            lib.set_autocast_enabled("cpu", True)
            look()
        look()
        return [row[:4] for row in seen], seen[0][4], seen[-1][4]

    assert states(ad) == states(torch)


def test_an_error_ends_the_region_and_other_threads_have_their_own():
    seen = []
    with pytest.raises(ValueError, match="cannot be multiplied"), ad.cpu.amp.autocast():
        thread = threading.Thread(target=lambda: seen.append(product_dtype()))
        thread.start()
        thread.join()
        with pytest.raises(ValueError):
            ad.ones(2, 3) @ ad.ones(2, 3)
        seen.append(product_dtype())
        ad.ones(2, 3) @ ad.ones(2, 3)
    assert [*seen, product_dtype()] == [ad.float32, ad.bfloat16, ad.float32]


def test_what_cannot_be_lowered_is_said(monkeypatch):
    from autodiff.cuda.amp import autocast

    monkeypatch.setattr(ad.devices, "has_gpu", lambda: False)
    for make in (autocast, lambda: ad.autocast("cuda", ad.bfloat16), lambda: ad.autocast("cpu", ad.float32)):
        with pytest.warns(UserWarning, match="autocast is disabled"), make():
            assert product_dtype() == ad.float32 and not ad.is_autocast_enabled()
    monkeypatch.setattr(ad.devices, "has_gpu", lambda: True)
    with pytest.warns(UserWarning, match="not implemented on the GPU"):
        autocast()
    with pytest.raises(RuntimeError, match="does not take bfloat16"):
        ad.autocast("cuda", ad.bfloat16)
    with pytest.raises(ValueError, match="'gpu'"):
        ad.autocast("gpu")


@pytest.mark.parametrize("create_graph", [False, True])
def test_a_backward_pass_is_not_autocast(create_graph):
    a, seen = ad.randn(4, 4, requires_grad=True), []
    a.register_hook(lambda g: seen.append(ad.is_autocast_enabled("cpu")))
    (want,) = ad.autograd.grad(ad.linalg.inv(a).sum(), a, create_graph=create_graph)
    with ad.autocast("cpu"):
        (got,) = ad.autograd.grad(ad.linalg.inv(a).sum(), a, create_graph=create_graph)
        assert product_dtype() == ad.bfloat16
    assert ad.equal(got, want) and seen == [False, False]


def test_transforms_and_higher_orders_follow_explicit_casts(rng):
    w, x = (ad.tensor(rng.standard_normal(shape, np.float32)) for shape in ((4, 5), (3, 5)))

    def results(loss):
        hessian_vector = ad.jvp(lambda w: ad.grad(loss)(w, x), (w,), (ad.ones_like(w),))
        tracked = w.clone().requires_grad_()
        (first,) = ad.autograd.grad(loss(tracked, x), tracked, create_graph=True)
        return leaves([ad.vmap(ad.grad(loss), (None, 0))(w, x), hessian_vector, ad.autograd.grad(first.sum(), tracked)])

    want = results(lambda w, x: F.linear(x.bfloat16(), w.bfloat16()).tanh().float().square().sum())
    with ad.autocast("cpu"):
        got = results(lambda w, x: F.linear(x, w).tanh().float().square().sum())
    for ours, explicit in zip(got, want, strict=True):
        assert ours.dtype == ad.float32 and (ours - explicit).norm() <= 0.02 * explicit.norm()


def recurrence(weight, state, steps=5):
    for _ in range(steps):
        state = (state @ weight.T).tanh()
    return state


@pytest.mark.parametrize("size", [8, 200])
def test_a_weight_in_a_loop_is_saved_once_and_sharing_changes_no_bit(size):
    weight, x, found = (ad.randn(size, size) / size).requires_grad_(), ad.randn(3, size, requires_grad=True), []
    for shares in (True, False):
        with ad.autocast("cpu", cache_enabled=shares):
            with ad.no_grad():
                recurrence(weight, x)
            y = recurrence(weight, x)
        saved = leaves([node.saved for node in nodes_behind([y.grad_fn])])
        assert not shares or len({a.ctypes.data for a in saved if a is not None and a.shape == weight.shape}) == 1
        found.append([y, *ad.autograd.grad(y.float().sum(), [weight, x])])
    assert all(map(ad.equal, *found))


def outside_write(weight):
    array = np.from_dlpack(weight.detach())
    ctypes.memmove(array.ctypes.data, (array + 1).tobytes(), array.nbytes)


WRITES = {
    "in place": lambda w: w.mul_(2),
    "through a view": lambda w: w[0].zero_(),
    "an item": lambda w: w.__setitem__((0, 0), w[0, 0].item() + 1),
    "through data": lambda w: w.data.add_(1),
    "new data": lambda w: setattr(w, "data", w.data * 3),
    "an optimizer": lambda w: (setattr(w, "grad", ad.ones_like(w)), ad.optim.SGD([w], 0.5).step()),
    "DLPack": outside_write,
    "another thread": lambda w: (t := threading.Thread(target=w.data.neg_), t.start(), t.join()),
}


@pytest.mark.usefixtures("eager_records")
@pytest.mark.parametrize("tracked", [False, True])
@pytest.mark.parametrize("size", [8, 200])
@pytest.mark.parametrize("write", WRITES)
def test_a_cast_is_never_stale(write, size, tracked):
    weight, x = ad.randn(size, size).requires_grad_(tracked), ad.randn(3, size)
    with ad.autocast("cpu"), ad.no_grad():
        for _ in range(4):
            assert ad.equal(x @ weight, x.bfloat16() @ weight.bfloat16())
            assert ad.equal(x @ weight[1:].T, x.bfloat16() @ weight[1:].T.bfloat16())
            WRITES[write](weight)


def test_a_cast_goes_with_its_tensor_or_its_region():
    def kept(x):
        casting.in_dtype(x, ad.bfloat16)
        return weakref.ref(casting.in_dtype(x, ad.bfloat16)._array)

    weight = ad.ones(300, 300)
    with ad.autocast("cpu"):
        of_weight, of_temporary = kept(weight), kept(weight * 2)
        assert of_weight() is not None and of_temporary() is None
    assert of_weight() is None


def test_checkpoint_repeats_its_function_in_the_same_state():
    layer, x, found = nn.Sequential(nn.Linear(5, 5), nn.Tanh(), nn.Linear(5, 2)), ad.randn(3, 5), []
    for call in (layer, lambda x: ad.checkpoint(layer, x)):
        with ad.autocast("cpu", ad.float16):
            y = call(x)
        with ad.autocast("cpu", ad.bfloat16):
            found.append(ad.autograd.grad(y.float().square().sum(), [*layer.parameters()]))
    assert all(map(ad.equal, *found))


@pytest.mark.parametrize("cast_inputs", [None, "float32"])
def test_custom_functions_see_what_they_do_in_pytorch(cast_inputs, torch):
    def seen_by(lib):
        seen = []

        def look(x):
            seen.append((lib.is_autocast_enabled("cpu"), str(x.dtype).removeprefix("torch.")))
            return x

        class Product(lib.autograd.Function):
            @staticmethod
            @lib.amp.custom_fwd(device_type="cpu", cast_inputs=cast_inputs and lib.float32)
            def forward(ctx, a, b):
                ctx.save_for_backward(look(a), look(b))
                return look(a @ b)

            @staticmethod
            @lib.amp.custom_bwd(device_type="cpu")
            def backward(ctx, g):
                a, b = ctx.saved_tensors
                return look(g @ b.T), look(a.T @ g)

        a, b = lib.full((2, 3), 3.0, dtype=lib.float16, requires_grad=True), lib.ones(3, 2, requires_grad=True)
        with lib.autocast("cpu", lib.float16):
            y = Product.apply(a, b)
        y.sum().backward()
        look(a.grad), look(b.grad)
        return seen, a.grad.tolist(), b.grad.tolist()

    assert seen_by(ad) == seen_by(torch)


class TestCompiled:
    def test_each_state_has_its_own_recording(self):
        weight, x = ad.randn(6, 6, requires_grad=True), ad.randn(3, 6)
        compiled = ad.compile(lambda x: recurrence(weight, x, 2), fullgraph=True)
        for dtype in [ad.bfloat16, None, ad.float16] * 2:
            with ad.autocast("cpu", dtype, enabled=dtype is not None):
                want = recurrence(weight, x, 2)  # whose cast of the weight is no constant of the recording
                got = compiled(x)
            assert got.dtype == want.dtype == (dtype or ad.float32)
            gradients = [ad.autograd.grad(y.float().sum(), weight)[0] for y in (got, want)]
            assert ad.allclose(got.float(), want.float(), atol=0.02) and ad.allclose(*gradients, atol=0.05)
            weight.data.normal_()

    @pytest.mark.parametrize("made_outside", [False, True])
    def test_a_step_with_a_region_inside_trains_as_uncompiled(self, made_outside):
        x, y, region, ends = ad.randn(16, 6), ad.randint(3, (16,)), ad.autocast("cpu"), []
        for wrap in (lambda step: step, lambda step: ad.compile(step, fullgraph=True)):
            ad.manual_seed(0)
            model = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 3))
            optimizer = ad.optim.SGD(model.parameters(), 0.5)

            def step(x, y, model=model, optimizer=optimizer):
                optimizer.zero_grad()
                with region if made_outside else ad.autocast("cpu"):
                    logits = model(x)
                    loss = F.cross_entropy(logits, y)
                loss.backward()
                optimizer.step()
                return logits

            step = wrap(step)
            assert [step(x, y).dtype for _ in range(4)] == [ad.bfloat16] * 4
            ends.append(nn.utils.parameters_to_vector(model.parameters()))
        assert ad.allclose(*ends, atol=0.01) and len(step._entries) == 1

    def test_a_call_that_backward_must_repeat_is_repeated_in_its_state(self):
        gain = [2.0]
        boosted = ad.primitive(x=lambda g: g * gain[0])(lambda x: x + 0)
        weight, x = ad.randn(6, 6, requires_grad=True), ad.randn(3, 6)

        def function(x):
            return boosted(recurrence(weight, x, 2).float()).sum()

        with ad.autocast("cpu"):
            losses = function(x), ad.compile(function, fullgraph=True)(x)
        gain[0] = 3.0
        assert ad.allclose(*(ad.autograd.grad(loss, weight)[0] for loss in losses), atol=0.05)

    def test_a_weight_in_a_loop_is_cast_once_between_writes(self):
        weight, x = ad.randn(6, 6, requires_grad=True), ad.randn(3, 6).bfloat16()

        @ad.autocast("cpu")
        @ad.no_grad()
        def twice(x):
            x = ad.einsum("bi,oi->bo", ad.einsum("bi,oi->bo", x, weight), weight)
            weight.neg_()
            return ad.einsum("bi,oi->bo", x, weight)

        compiled = ad.compile(twice, fullgraph=True)
        first, second = compiled(x), compiled(x)
        assert ad.equal(first, twice(x)) and ad.equal(second, -first)
        assert compiled.explain(ops=True).count("cast") == 2
